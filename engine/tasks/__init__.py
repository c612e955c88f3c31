"""Ready-made workloads, built on the public API alone. Importing this registers all of them."""

import importlib
import pkgutil

for _task in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_task.name}")
