"""Starting and supervising ranks."""

from .entry import DEFAULT_TIMEOUT as DEFAULT_TIMEOUT
from .entry import is_restart as is_restart
from .entry import launch as launch
