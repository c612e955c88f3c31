"""The machinery behind `train_loop.py`: hooks in order, stopping together, each rank's state."""
