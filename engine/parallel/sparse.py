"""Embeddings with sparse gradients."""

import logging

import torch
from torch import nn

from engine.utils import InputError

from .wrappers import named_parameters

logger = logging.getLogger(__name__)


def sparse_embeddings(model: nn.Module) -> dict[str, nn.Embedding | nn.EmbeddingBag]:
    """Return the embeddings of `model` that have `sparse=True`, by name."""
    kinds = nn.Embedding | nn.EmbeddingBag
    return {name: m for name, m in model.named_modules() if isinstance(m, kinds) and m.sparse}


def copy_sparse_gradients(model: nn.Module) -> None:
    """Give each sparse gradient memory of its own. A second call changes nothing.

    Its values are a view of the gradient of the embedding's output. So averaging or unscaling them
    in place would also change the gradient of any layer whose output is added to that.
    """
    for embedding in sparse_embeddings(model).values():
        for weight in embedding.parameters():
            if torch.clone not in (weight._backward_hooks or {}).values():
                is_trained = weight.requires_grad  # a frozen one may be unfrozen later
                weight.requires_grad_().register_hook(torch.clone)
                weight.requires_grad_(is_trained)


def prepare_for_ddp(model: nn.Module, can_send_sparse: bool) -> None:
    """Turn off `sparse` where DDP would expect a sparse gradient that it does not get or send."""
    embeddings = sparse_embeddings(model)
    others = [module for module in model.modules() if module not in embeddings.values()]
    dense = {parameter for module in others for parameter in module.parameters(recurse=False)}
    for name, embedding in embeddings.items():
        if not can_send_sparse or not dense.isdisjoint(embedding.parameters()):
            embedding.sparse = False
            logger.info("The gradient of %s is averaged as a dense tensor.", name)
    copy_sparse_gradients(model)


def explain_ddp_failure(model: nn.Module, error: RuntimeError) -> None:
    """Raise if DDP's `error` is about a gradient that is sparse without a sparse embedding."""
    declared = {p for module in sparse_embeddings(model).values() for p in module.parameters()}
    for name, parameter in named_parameters(model).items():
        if parameter.grad is not None and parameter.grad.is_sparse != (parameter in declared):
            kind = "sparse" if parameter.grad.is_sparse else "dense"
            raise InputError(
                f"{name} has {kind} gradients, but DDP expects sparse ones from exactly the "
                "embedding modules with sparse=True. Make it dense with sparse=False, or set "
                "PARALLEL.STRATEGY fsdp."
            ) from error
