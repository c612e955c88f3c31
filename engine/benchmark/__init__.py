"""The speed and memory benchmarks of tools/benchmark.py."""
