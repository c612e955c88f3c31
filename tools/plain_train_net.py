#!/usr/bin/env python
"""Train in a plain loop, with the components and flags of `train_net.py` but no trainer or hooks.

A resumed run continues with the right samples. Unlike a trainer, this loop does not restore each
rank's random state, save on a signal or report hangs.
"""

import argparse
from contextlib import nullcontext
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from engine import (
    DefaultTrainer,
    comm,
    create_ddp_model,
    default_argument_parser,
    default_setup,
    default_writers,
    launch_from_args,
    load_config,
)
from engine.checkpoint import DetectionCheckpointer, PeriodicCheckpointer
from engine.config import CfgNode
from engine.evaluation import flatten_results_dict
from engine.events import EventStorage
from engine.modeling import build_model
from engine.solver import (
    auto_scale_workers,
    build_lr_scheduler,
    build_optimizer,
    build_precision,
    resolve_epochs,
)
from engine.utils import InputError, to_device


def train(cfg: CfgNode, resume: bool) -> dict[str, Any]:
    if cfg.PARALLEL.TENSOR.SIZE > 1:
        raise InputError("This loop uses only DDP. For PARALLEL.TENSOR.SIZE, use train_net.py.")
    cfg = auto_scale_workers(cfg, cfg.SOLVER.SCALE_TO_WORLD_SIZE or comm.get_world_size())
    model: Any = create_ddp_model(build_model(cfg), broadcast_buffers=False)
    loader = DefaultTrainer.build_loader_for(cfg, model)
    cfg = resolve_epochs(cfg, loader)
    max_iter, micro_batches = cfg.SOLVER.MAX_ITER, cfg.SOLVER.ACCUMULATE_STEPS
    optimizer = build_optimizer(cfg, model)
    scheduler = build_lr_scheduler(cfg, optimizer)
    precision = build_precision(cfg)

    checkpointer = DetectionCheckpointer(
        model,
        cfg.OUTPUT_DIR,
        save_frozen=cfg.SOLVER.SAVE_FROZEN,
        optimizer=optimizer,
        scheduler=scheduler,
        precision=precision,
    )
    periodic = PeriodicCheckpointer(
        checkpointer, cfg.SOLVER.CHECKPOINT_PERIOD, max_iter, cfg.SOLVER.MAX_TO_KEEP or None
    )
    checkpointer.add_checkpointable("periodic", periodic)
    if hasattr(loader, "state_dict"):
        checkpointer.add_checkpointable("loader", loader)
    rates = list(scheduler.base_lrs)
    extras = checkpointer.resume_or_load(cfg.MODEL.WEIGHTS, resume=resume)
    start_iter = extras["iteration"] + 1 if checkpointer.resumed else 0
    if scheduler.base_lrs != rates:  # the optimizer came back as saved, but the config's rates win
        scheduler.base_lrs = rates
        scheduler.step(scheduler.last_epoch)

    writers = default_writers(cfg.OUTPUT_DIR, max_iter) if comm.is_main_process() else []
    for writer in writers:
        writer.rewind(start_iter)

    def evaluate() -> dict[str, Any]:
        results = DefaultTrainer.test(cfg, model)
        storage.put_scalars(**flatten_results_dict(results), smoothing_hint=False)
        return results

    batches = iter(loader)
    with EventStorage(start_iter) as storage:
        for iteration in range(start_iter, max_iter):
            optimizer.zero_grad()
            for left in reversed(range(micro_batches)):
                defer_sync = left and isinstance(model, DistributedDataParallel)
                with model.no_sync() if defer_sync else nullcontext():
                    with precision.autocast():
                        output = model(to_device(next(batches), cfg.MODEL.DEVICE))
                    losses = output if isinstance(output, dict) else {"total_loss": output}
                    total = losses.get("total_loss", sum(losses.values()))
                    precision.scale(total / micro_batches).backward()
            precision.step(optimizer)
            storage.losses.add(iteration, {name: loss.detach() for name, loss in losses.items()})
            storage.put_scalar("lr", optimizer.param_groups[0]["lr"], smoothing_hint=False)
            scheduler.step()

            done = iteration + 1
            periodic.step(iteration)
            period = cfg.TEST.EVAL_PERIOD
            evaluates = period and done % period == 0 and done < max_iter
            if evaluates:
                evaluate()
            if evaluates or done % cfg.LOG_PERIOD == 0 or done == max_iter:
                storage.losses.share()
                for writer in writers:
                    writer.write()
            storage.step()

        results = evaluate()
        for writer in writers:
            writer.write()
            writer.close()
    return results


def main(args: argparse.Namespace) -> dict[str, Any]:
    cfg = load_config(args)
    default_setup(cfg, args)
    if args.eval_only:
        return DefaultTrainer.evaluate(cfg, resume=args.resume)
    return train(cfg, args.resume)


def cli() -> None:
    launch_from_args(main, default_argument_parser().parse_args())


if __name__ == "__main__":
    cli()
