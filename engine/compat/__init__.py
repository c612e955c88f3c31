"""Runs unedited Detectron2 scripts on Hookline, using only the public API.

`runner` starts the script and its ranks, and `names` lists what is replaced in Detectron2. The
modules that `names` imports need Detectron2.
"""

from .runner import run_script as run_script
