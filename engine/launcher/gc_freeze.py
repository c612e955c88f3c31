"""Imported last by the fork server, and by nothing else."""

import gc
import weakref

# A rank need not finalize what it inherits. Deregistering torch's operators would delay its exit.
for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
    finalizer.atexit = False

# A rank's garbage collector would write to every inherited object, and so copy all their pages.
gc.freeze()
