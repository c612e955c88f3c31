"""The run folder: its lock, its config and logs, and the files of earlier runs."""

from .folder import Run as Run
from .folder import check_output_dir as check_output_dir
