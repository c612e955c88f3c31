"""Built-in models and data sets, which use only the public API. Importing this registers them."""

from . import classification, detection, gan, language, synthetic  # noqa: F401
