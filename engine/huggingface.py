"""The calling conventions of `transformers` and `peft` models. Neither library is imported."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch

from engine.utils import InputError
from engine.utils.tensors import tensors_in

_MODEL_CLASSES = {"PreTrainedModel", "PeftModel", "PeftMixedModel"}
_IGNORED_LABEL = -100


def is_huggingface(model: object) -> bool:
    """Return whether the unwrapped `model` is a `transformers` or a `peft` model."""
    kind: type = type(model)
    return not _library_classes(kind).isdisjoint(_MODEL_CLASSES)


def is_peft(module: object) -> bool:
    """Return whether `module` is one of `peft`'s wrappers or layers."""
    return any(each.__module__.startswith("peft.") for each in type(module).__mro__)


def is_model_output(output: object) -> bool:
    """Return whether `output` is one of the `ModelOutput`s that these models return."""
    kind: type = type(output)
    return "ModelOutput" in _library_classes(kind)


def keywords_for(model: Any, batch: Any) -> dict[str, Any] | None:
    """Return the keywords to call the unwrapped `model` with, or None if it takes `batch` whole."""
    if not (is_huggingface(model) and isinstance(batch, Mapping)):
        return None
    kind: type = type(_base_model(model))
    parameters = _forward_parameters(kind)
    first = next(iter(parameters.values()))
    is_required = first.default is first.empty and first.kind is first.POSITIONAL_OR_KEYWORD
    if is_required and first.name not in batch:  # a subclass with `forward(self, batch)`
        return None
    # A pass in training has no use for a cache, and a recomputed block would extend it twice.
    uncached = model.training and "use_cache" in parameters
    return {"use_cache": False, **batch} if uncached else dict(batch)


def loss_of(output: Any, batch: Mapping[str, Any]) -> Any:
    """Return the loss in the output of a model that was called with keywords."""
    if isinstance(output, tuple):  # from `return_dict=False`
        return output[0]
    if is_model_output(output) and output.get("loss") is None:
        raise InputError(
            f"The model returned no loss for a batch with the keys {', '.join(batch)}. Add "
            "`labels` to the batch, as transformers' collators do, or pass loss_fn=."
        )
    return output.get("loss", output) if isinstance(output, Mapping) else output


def split_labels(model: Any, batch: Mapping[str, Any]) -> tuple[Mapping[str, Any], Any]:
    """Return the model's input and the labels, for a loss that the caller computes."""
    # An encoder-decoder derives the decoder's input from the labels.
    keeps_labels = _setting(model, "is_encoder_decoder", False)
    return {k: v for k, v in batch.items() if keeps_labels or k != "labels"}, batch["labels"]


def count_labels(model: Any, batch: Any) -> torch.Tensor | int:
    """Return the number of terms in the model's mean loss on `batch`, without reading a tensor."""
    keywords = keywords_for(model, batch) or {}
    labels, is_shifted = keywords.get("shift_labels"), "shift_labels" in keywords
    labels = labels if is_shifted else keywords.get("labels")
    if not isinstance(labels, torch.Tensor) or _setting(model, "ctc_loss_reduction", None):
        return next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim), 1)
    if not is_shifted and _skips_first_label(model):
        labels = labels[..., 1:]
    return (labels != _setting(model, "semantic_loss_ignore_index", _IGNORED_LABEL)).sum()


def _skips_first_label(model: Any) -> bool:
    """A causal model has no prediction for the first label, unless it takes them shifted.

    Encoder-decoders take them so, as do their decoders alone, XLM and XLNet. With peft's prompt
    tuning, the last virtual token predicts the first label.
    """
    adapter: Any = getattr(model, "active_peft_config", None)
    if getattr(adapter, "is_prompt_learning", False) and adapter.peft_type != "PREFIX_TUNING":
        return False
    base = _base_model(model)
    config = getattr(base, "config", None)
    is_decoder = hasattr(config, "decoder_layers") or hasattr(config, "num_decoder_layers")
    if is_decoder or _setting(model, "model_type", "") in ("xlm", "flaubert", "xlnet"):
        return False
    kind: type = type(base)
    generates = "GenerationMixin" in _library_classes(kind)
    return generates and not _setting(model, "is_encoder_decoder", False)


def tensor_parallel_plan(model: Any) -> Mapping[str, str] | None:
    """Return the plan that a `transformers` model comes with, if any."""
    kind: type = type(model)
    return getattr(model, "tp_plan", None) if "PreTrainedModel" in _library_classes(kind) else None


def layers_to_split(layer: Any, style: object) -> list[Any]:
    """Return `layer` or, if it has a LoRA adapter, its base and the factor on the split side."""
    side = {"colwise": "lora_B", "rowwise": "lora_A"}.get(style) if isinstance(style, str) else None
    if side and is_peft(layer) and hasattr(layer, side) and not layer.lora_variant:
        return [layer.base_layer, *getattr(layer, side).values()]
    return [layer]


def _base_model(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _setting(model: Any, name: str, default: Any) -> Any:
    return getattr(getattr(model, "config", None), name, default)


@functools.cache
def _library_classes(kind: type) -> set[str]:
    libraries = ("transformers.", "peft.")
    return {each.__name__ for each in kind.__mro__ if each.__module__.startswith(libraries)}


@functools.cache
def _forward_parameters(kind: Any) -> dict[str, inspect.Parameter]:
    return dict(list(inspect.signature(kind.forward).parameters.items())[1:])
