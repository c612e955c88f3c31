"""Writers for experiment trackers, whose clients run in a process of their own."""

from .writers import MLflowWriter as MLflowWriter
from .writers import WandbWriter as WandbWriter
