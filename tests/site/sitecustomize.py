"""Shortens each Python process that the tests start. Python runs this file at start-up.

Importing torch creates so many objects that the garbage collector's passes over them, during the
import and at the exit, take a quarter of a short process's time.
"""

import atexit
import gc

gc.set_threshold(*gc.get_threshold()[:2], 1000)  # young objects are collected as often as ever
atexit.register(gc.freeze)
