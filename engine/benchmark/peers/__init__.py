"""Hookline beside a hand-written loop, Lightning, Accelerate and Detectron2."""
