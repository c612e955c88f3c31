"""Hooks by name."""

from engine.utils import Registry

HOOK_REGISTRY = Registry("hook")
