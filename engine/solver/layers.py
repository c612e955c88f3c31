"""Finds the normalization layers, embeddings and output heads of any library's model."""

import re

from torch import nn

TORCH_NORM_LAYERS = (
    nn.modules.batchnorm._NormBase,  # BatchNorm and InstanceNorm have no public base class
    nn.GroupNorm,
    nn.LayerNorm,
    nn.LocalResponseNorm,
    nn.RMSNorm,
)
_NORM_CLASS = re.compile(r"[Nn]orm(ali[sz]ation)?(?![a-z])")
_NORM_CLASS_OF_ANY_SHAPE = re.compile(r"(Layer|RMS|Rms)Norm$")
_EMBEDDING_CLASS = re.compile(r"Embed|PositionalEncoding")
_EMBEDDING_NAME = re.compile(r"emb|^pos(ition\w*)?(_|$)|tokens?$")
_HEAD_NAME = re.compile(r"(^|_)(head|classifier|score|logits|pred|predictor|qa_outputs)$")


def is_norm_layer(module: nn.Module) -> bool:
    """Return whether `module` is a normalization layer, such as `LlamaRMSNorm`.

    Its class has the word Norm in its name. Unlike `ConvNormAct` or `WeightNormLinear`, it has no
    layers with parameters inside, and its own parameters are vectors.
    """
    if isinstance(module, TORCH_NORM_LAYERS):
        return True
    names = [kind.__name__ for kind in type(module).__mro__]
    if not any(map(_NORM_CLASS.search, names)) or isinstance(module, nn.Linear):
        return False
    if any(True for child in module.children() for _ in child.parameters()):
        return False
    return any(map(_NORM_CLASS_OF_ANY_SHAPE.search, names)) or all(
        not nn.parameter.is_lazy(p) and sum(size > 1 for size in p.shape) <= 1
        for p in module.parameters()
    )


def hidden_matrices(model: nn.Module) -> set[nn.Parameter]:
    """Return the 2-D parameters that belong to no embedding, output head or normalization."""
    excluded = {p for layer in _output_layers(model) for p in layer.parameters()}
    for module in model.modules():
        is_embedding = any(_EMBEDDING_CLASS.search(kind.__name__) for kind in type(module).__mro__)
        for name, parameter in module.named_parameters(recurse=False):
            if is_embedding or _EMBEDDING_NAME.search(name) or is_norm_layer(module):
                excluded.add(parameter)
    return {parameter for parameter in model.parameters() if parameter.ndim == 2} - excluded


def _output_layers(model: nn.Module) -> list[nn.Module]:
    """Return the last linear layer of each part that is named like a head, or else the model's."""
    heads = [m for name, m in model.named_modules() if _HEAD_NAME.search(name.rpartition(".")[2])]
    layers = [_last_linear_layer(head) or head for head in heads]
    return layers or list(filter(None, [_last_linear_layer(model)]))


def _last_linear_layer(module: nn.Module) -> nn.Module | None:
    """A layer with an adapter, such as peft's `lora.Linear`, is returned whole."""
    if isinstance(module, nn.Linear) or type(module).__name__ == "Linear":
        return module
    return next(filter(None, map(_last_linear_layer, reversed(list(module.children())))), None)
