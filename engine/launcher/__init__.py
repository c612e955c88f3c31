"""Starting and supervising ranks."""

from .api import DEFAULT_TIMEOUT as DEFAULT_TIMEOUT
from .api import launch as launch
