"""Hookline: Detectron2's training engine for any PyTorch model."""
