"""What classification and detection share: config keys, images, libraries and prediction."""

from . import keys  # noqa: F401  (defines the config keys)
