"""The command line of `--task tune`."""

import argparse
from collections.abc import Iterator
from contextlib import closing

from engine.benchmark.memory.command import world_size_of
from engine.benchmark.memory.dry_run import with_overrides
from engine.benchmark.timing import TimingOptions, describe_hardware, positive, save_json
from engine.config import CfgNode, import_user_modules
from engine.defaults import load_config
from engine.launcher.placement import Placement, plan_placement, torchrun_placement
from engine.memory.usage import format_bytes, parse_bytes
from engine.utils import InputError
from engine.utils.errors import RunError
from engine.utils.signals import stop_signals

from .candidates import Runner, usable_memory
from .memory_plans import MemoryPlans
from .output import TunedConfig
from .peaks import Changes, Peaks
from .predicted import choose_from_predictions
from .results import FASTER, Tuning, describe
from .search import Search
from .time_limit import OutOfTime, TimeLimit
from .updates import rounding_of

_SHARE_FOR_SCAN = 0.05  # of the time limit, at most
_WIDE_TOLERANCE = 0.05


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `--task tune`."""
    add = parser.add_argument_group("--task tune").add_argument
    add("--output", metavar="FILE", help="the .yaml file to write the tuned config to")
    add(
        "--time-limit",
        type=positive(float),
        default=900.0,
        metavar="SECONDS",
        help="how long to search at most (default: %(default)g)",
    )
    add("--allow-precision", action="store_true", help="also try bfloat16, TF32 and compression")


def run(args: argparse.Namespace) -> None:
    """Search, print the table, and write the config."""
    if not args.output:
        raise InputError("--task tune needs --output FILE.yaml, for the config that it writes.")
    with stop_signals.handled(), closing(TimeLimit(args.time_limit)) as limit:
        cfg = load_config(args)
        import_user_modules(cfg.IMPORTS)
        output = TunedConfig(args.output, cfg, args.config_file, args.opts)
        try:
            result = _tune(cfg, args, limit)
        except RunError as error:
            raise SystemExit(f"error: {error}") from None
    result.notes += output.notes
    print(result, flush=True)
    if result.chosen:
        output.write(result.chosen.changes, [result.summary(), *result.warnings])
        print(f"\n{result.summary()}\nWrote {output.path}, with {describe(result.chosen.changes)}.")
    if args.json:
        save_json(result.as_dict() | {"seconds": limit.elapsed}, args.json)
    if not result.chosen:
        raise SystemExit(f"error: {_why_nothing_fits(result)}")


def _tune(cfg: CfgNode, args: argparse.Namespace, limit: TimeLimit) -> Tuning:
    placement = None if args.predict_world_size is not None else _placement(cfg, args)
    world_size = placement.ranks if placement else world_size_of(cfg, args)
    memory_limit = _memory_limit(cfg, args, placement)
    result = Tuning(
        world_size, memory_limit, describe_hardware(cfg.MODEL.DEVICE) if placement else ""
    )
    scan_seconds = min(args.scan_seconds, _SHARE_FOR_SCAN * limit.seconds)
    with closing(Peaks(cfg, world_size, limit, scan_seconds)) as peaks:
        seeded = with_overrides(cfg, {"SEED": max(cfg.SEED, 0)})  # all trials get the same batches
        plans = MemoryPlans(seeded, world_size, peaks, memory_limit)
        if placement:
            options = TimingOptions.from_args(args)
            with closing(Runner(plans, placement, limit, options, args.allow_precision)) as runner:
                Search(runner, result, args.allow_precision).run()
            result.notes += _doubts(runner, result)
        else:
            try:
                choose_from_predictions(plans, result, args.allow_precision)
            except OutOfTime:
                result.is_cut_short = True
    result.notes += peaks.notes
    if result.chosen and args.memory_limit and not result.chosen.peak_bytes:
        result.chosen = None
    if result.chosen:
        result.warnings = _effects(plans, result.chosen.changes)
    return result


def _placement(cfg: CfgNode, args: argparse.Namespace) -> Placement:
    device, group = cfg.MODEL.DEVICE, cfg.PARALLEL.DEVICES_PER_RANK
    if args.num_machines == 1 and not torchrun_placement(device, group):
        placement = plan_placement(args.num_gpus, 1, 0, None, device, group)
        if placement.launchers == 1:
            return placement
    raise InputError(
        "--task tune starts its own jobs on one machine. Run it in one process, with --num-gpus N. "
        "For a job on several machines, give --predict-world-size."
    )


def _memory_limit(cfg: CfgNode, args: argparse.Namespace, placement: Placement | None) -> int:
    if args.memory_limit is not None:
        return parse_bytes(args.memory_limit)
    return usable_memory(cfg.MODEL.DEVICE, placement.ranks if placement else 1)


def _doubts(runner: Runner, result: Tuning) -> Iterator[str]:
    """Yield what has made the checks or the timings less exact than usual."""
    if result.chosen and (tolerance := result.chosen.tolerance or 0) > _WIDE_TOLERANCE:
        yield (
            "Rounding or random numbers move this model's gradient so much that a difference of "
            f"{tolerance:.0%} in all of it would have passed. Single layers are checked too."
        )
    if result.chosen and result.chosen.outcome == FASTER and not result.is_confirmed:
        yield "The time or the memory did not suffice to time the choice again, in new rounds."
    if runner.has_timed_apart:
        yield "Two jobs did not fit in memory together, so some were timed one after the other."


def _effects(plans: MemoryPlans, changes: Changes) -> list[str]:
    effects = []
    if effect := plans.effect_on_results(changes):
        effects.append(f"These settings alter the results, and nothing else fits. {effect}")
    if rounding_of(with_overrides(plans.cfg, changes)) > rounding_of(plans.cfg):
        effects.append("These settings have a lower precision, as --allow-precision permits.")
    return effects


def _why_nothing_fits(result: Tuning) -> str:
    text = f"No settings were found that work within {format_bytes(result.memory_limit)}, so no "
    if result.is_cut_short:
        return text + "config was written. Raise --time-limit."
    return text + "config was written. Use more ranks or a smaller batch, or see the table above."
