"""Measurements of speed and memory, behind tools/benchmark.py and tools/compare_peers.py."""
