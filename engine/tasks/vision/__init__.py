"""Shared by classification and detection: config keys, images, model zoos and prediction."""

from . import config  # noqa: F401  (defines the config keys)
