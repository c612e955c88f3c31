"""Benchmarks for developing Hookline. They run from a clone and are not installed."""
