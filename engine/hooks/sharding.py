from engine.train_loop import HookBase

from .requirements import require_every_rank


def require_whole_model(hook: HookBase) -> None:
    """Refuse a hook that needs the whole model on only some ranks, if no rank has all of it."""
    strategy = getattr(hook.trainer, "strategy", None)
    if strategy and strategy.sharded:
        require_every_rank(hook, f"under {strategy.name} no rank has the whole model")
