"""Starting and supervising ranks."""

from .entry import DEFAULT_TIMEOUT as DEFAULT_TIMEOUT
from .entry import launch as launch
