"""Builds torchvision and timm networks by name."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from engine.utils import InputError, did_you_mean, import_extra

from ..model_args import check_arguments, keyword_defaults

# Their auxiliary heads return tuples, and their published weights expect rescaled input.
_INCEPTION_SETTINGS = {"aux_logits": False, "transform_input": True, "init_weights": True}


@dataclass(frozen=True)
class Network:
    """A module, and the statistics of each input channel (from 0 to 1) that it expects."""

    module: nn.Module
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)


def find_library(name: str, others: Iterable[str] = ()) -> tuple[str, str]:
    """Split `[library/]architecture[.weights]` into the library and the rest.

    Without a prefix, torchvision is tried first. `others` are more names to suggest in an error.
    """
    prefix, _, model = name.rpartition("/")
    architecture, _, tag = model.partition(".")
    known = list(others)
    if prefix in ("", "torchvision"):
        models = import_extra("torchvision.models", "vision")
        if architecture in models.list_models(models):
            tags = models.get_model_weights(architecture).__members__
            if not tag or tag in tags:
                return "torchvision", model
            known += [f"{architecture}.{tag}" for tag in tags]
        known += models.list_models(models)
    if prefix in ("", "timm"):
        timm = import_extra("timm", "vision")
        tagged = timm.list_pretrained(f"{architecture}.*")
        if timm.is_model(architecture) and (not tag or model in tagged):
            return "timm", model
        known += timm.list_models() + tagged
    raise InputError(
        f"MODEL.BACKBONE.NAME is {name!r}, which is not a torchvision or timm architecture."
        f"{did_you_mean(model, known)}"
    )


def _downloading(name: str, download: Callable[[], Any]) -> Any:
    try:
        return download()
    except Exception as error:  # each library and hub client has errors of its own
        raise InputError(
            f"Cannot get the pretrained weights of {name}: {error}\nCheck the network, name a file "
            "in MODEL.WEIGHTS, or set MODEL.BACKBONE.PRETRAINED to False."
        ) from error


def _build(
    name: str, builder: Callable[..., nn.Module], arguments: Mapping[str, Any], **fixed: Any
) -> nn.Module:
    """`builder(**fixed, **arguments)`, where `arguments` come from the config."""
    if arguments:
        plain = builder(**fixed)  # the builder passes extra arguments to this class
        ours = ("weights", "progress", "pretrained", *fixed)
        check_arguments(arguments, keyword_defaults(builder, type(plain), without=ours), name)
    try:
        return builder(**fixed, **arguments)
    except (TypeError, ValueError, AssertionError) as error:
        raise InputError(f"{name} cannot be built with MODEL.ARGS {arguments}: {error}") from error


def timm_network(
    name: str, pretrained: bool, arguments: Mapping[str, Any], **fixed: Any
) -> Network:
    """Build a timm model. `fixed` are the task's own arguments for `timm.create_model`."""
    create = import_extra("timm", "vision").create_model
    module = _build(name, create, arguments, model_name=name, **fixed)
    if pretrained:
        module = _downloading(name, lambda: create(name, pretrained=True, **fixed, **arguments))
    source: Any = module.pretrained_cfg
    return Network(module, source["mean"], source["std"])


def copy_pretrained(
    name: str, builder: Callable[..., nn.Module], weights: Any, module: nn.Module
) -> set[str]:
    """Copy the pretrained torchvision `weights` whose shapes match, and return their keys."""
    source = _downloading(name, lambda: builder(weights=weights, progress=False)).state_dict()
    own = module.state_dict()
    fitting = {key for key in own if key in source and source[key].shape == own[key].shape}
    own.update({key: source[key] for key in fitting})
    module.load_state_dict(own)
    return fitting


def torchvision_network(
    name: str, pretrained: bool, arguments: Mapping[str, Any], **fixed: Any
) -> Network:
    """Build a torchvision classifier. If `pretrained`, load every weight whose shape matches."""
    models = import_extra("torchvision.models", "vision")
    architecture, _, tag = name.partition(".")
    builder = models.get_model_builder(architecture)
    weights = models.get_model_weights(architecture)[tag or "DEFAULT"]
    if architecture in ("googlenet", "inception_v3"):
        fixed |= _INCEPTION_SETTINGS
    module = _build(name, builder, arguments, **fixed)
    if pretrained:
        copy_pretrained(name, builder, weights, module)
    return Network(module, tuple(weights.transforms().mean), tuple(weights.transforms().std))
