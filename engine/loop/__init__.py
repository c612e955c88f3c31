"""The parts of a trainer: its state, its hook dispatch and its stop controller."""
