"""The model registry and the model summary."""

from .build import META_ARCH_REGISTRY, build_model, compile_model

__all__ = ["META_ARCH_REGISTRY", "build_model", "compile_model"]
