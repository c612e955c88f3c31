"""The loss and the metrics that `fit` computes on its held-out data."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from numbers import Real
from typing import Any

import torch
from torch import nn

from engine import comm
from engine.evaluation.held_out import ForwardPass, WeightedMeans, forward_passes
from engine.evaluation.inference import inference_context
from engine.events import EventStorage
from engine.hooks.validation_loss import training_losses
from engine.huggingface import is_model_output
from engine.parallel.calling import ModelLoss, describe, for_torch_module
from engine.parallel.objective import TOTAL, named_losses, total_of
from engine.protocols import AccumulatesMetric, implements
from engine.train_loop import SimpleTrainer
from engine.utils import InputError, preserved_random_state, to_device
from engine.utils.devices import device_of

from .undo import undone_by


def validate(
    trainer: SimpleTrainer, batches: Iterable[tuple[int, Any]], metrics: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the loss and the `metrics` over all ranks' `batches`, which come with their sizes."""
    model, strategy = trainer.model, trainer.strategy
    loss, weigh = ModelLoss(model, trainer.loss_fn), trainer.objectives[0].loss_weight
    losses, means = WeightedMeans(strategy.mesh), WeightedMeans(strategy.mesh)
    accumulating = {k: v for k, v in metrics.items() if implements(v, AccumulatesMetric)}
    for metric in accumulating.values():
        metric.reset()
        to_device(metric, device_of(model))
    returns_loss, samples = True, 0
    with torch.no_grad(), inference_context(model), EventStorage(), preserved_random_state(0):
        for each in _passes(trainer, loss, weigh, batches):
            samples += each.size
            with trainer.precision.autocast():
                value = _loss_in_eval_mode(trainer, loss, each)
            returns_loss &= value is not None
            losses.add({} if value is None else {"loss": value}, each.weight)
            if strategy.mesh.model_rank == 0:  # the others have the same samples
                means.add(_update_metrics(metrics, each), each.size)
    if not sum(comm.all_gather(samples)):
        raise InputError("fit's val has no samples.")
    results: dict[str, Any] = losses.compute()
    if not all(comm.all_gather(returns_loss)):
        with preserved_random_state(0):
            results = {"loss": training_losses(trainer, iter(batches)).get(TOTAL, 0.0)}
    results |= means.compute()
    return results | {name: _plain(_compute(metric)) for name, metric in accumulating.items()}


def _passes(trainer: SimpleTrainer, *arguments: Any) -> Iterator[ForwardPass]:
    """Run only the model in mixed precision, and not the metrics."""
    passes = forward_passes(trainer.strategy, *arguments)
    while True:
        with trainer.precision.autocast():
            each = next(passes, None)
        if each is None:
            return
        yield each


def _loss_in_eval_mode(trainer: SimpleTrainer, loss: ModelLoss, each: ForwardPass) -> Any:
    """Return None if the model gives predictions in eval mode, and its loss only in training."""
    if not (loss.loss_fn or trainer.strategy.runs_whole_model):
        return None
    output = loss.of_output(each.inputs, each.output, each.target)
    if not (loss.loss_fn or is_model_output(output)):
        terms = list(output.values()) if isinstance(output, Mapping) else [output]
        if not terms or not all(isinstance(t, torch.Tensor) and not t.ndim for t in terms):
            return None
    return total_of(named_losses(output))


def _update_metrics(metrics: Mapping[str, Any], each: ForwardPass) -> dict[str, Any]:
    """Update the metrics that accumulate, and return the others' values for this batch."""
    values = {}
    for name, metric in metrics.items():
        output, target = for_torch_module(metric, each.output), _target_of(each)
        if implements(metric, AccumulatesMetric):
            metric.update(output, target)
            continue
        values[name] = value = metric(output, target)
        if not isinstance(value, Real) and not (torch.is_tensor(value) and value.numel() == 1):
            raise InputError(
                f"The metric {name} must return one number, its mean over the batch, but its "
                f"result is {describe(value)}."
            )
    return values


def _target_of(each: ForwardPass) -> Any:
    """Without `loss_fn`, it is a mapping's `labels`, the second of a pair, or else the batch."""
    batch = each.batch
    if each.target is not None:
        return each.target
    if isinstance(batch, Mapping):
        return batch.get("labels", batch)
    is_pair = isinstance(batch, list | tuple) and len(batch) == 2
    return batch[1] if is_pair and not isinstance(batch[0], Mapping) else batch


def _compute(metric: Any) -> Any:
    """Gather the states as objects. torchmetrics' own way aborts if a rank has had no batch."""

    def gather(state: torch.Tensor, group: object = None) -> list[torch.Tensor]:
        states = comm.all_gather(state)
        return [each for each in states if each.numel()] or states

    parts = list(metric.modules()) if isinstance(metric, nn.Module) else []
    with ExitStack() as undo:
        with undone_by(undo, parts):
            for part in parts:
                if getattr(part, "dist_sync_fn", False) is None:
                    vars(part)["dist_sync_fn"] = gather
        return metric.compute()


def _plain(value: Any) -> Any:
    """Return a float or, for a metric with several values, a dict of them."""
    if isinstance(value, torch.Tensor) and value.numel() != 1:
        value = list(value)
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items()}
    return float(value)
