"""Compares Hookline with a hand-written loop, Lightning, Accelerate and Detectron2."""
