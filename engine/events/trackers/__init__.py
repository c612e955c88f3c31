"""Writers for experiment trackers, whose clients run in a subprocess."""
