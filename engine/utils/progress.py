"""A count of signs of life, which the watchdog reads to tell a hang from slow work."""

_count = 0


def report_progress() -> None:
    """Tell the watchdog that this rank is alive. Call it from any long loop of your own."""
    global _count
    _count += 1


def progress_count() -> int:
    """A number that grows as long as this rank gets work done."""
    return _count
