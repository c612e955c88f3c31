"""A progress counter, with which the watchdog tells a hang from slow work."""

_count = 0  # global because `report_progress()` takes no argument


def report_progress() -> None:
    """Tell the watchdog that this rank is making progress. Call it from your own long loops."""
    global _count
    _count += 1


def progress_count() -> int:
    """Return how many times `report_progress` has been called."""
    return _count
