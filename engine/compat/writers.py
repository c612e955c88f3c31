"""The console's writer."""

from typing import Any

from detectron2.utils.events import CommonMetricPrinter as TheirPrinter

from engine import events


class CommonMetricPrinter(events.CommonMetricPrinter, TheirPrinter):
    """Hookline's, with the private members that a subclass's own `write` uses."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        events.CommonMetricPrinter.__init__(self, *args, **kwargs)
        TheirPrinter.__init__(self, *args, **kwargs)
