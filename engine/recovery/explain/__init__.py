"""`--explain N`: replaying a run up to iteration N, and naming what went wrong in that step."""
