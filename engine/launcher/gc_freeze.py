"""Imported last by the fork server, and by nothing else."""

import gc

# A rank's garbage collector would write to every inherited object, and so copy all their pages.
gc.freeze()
