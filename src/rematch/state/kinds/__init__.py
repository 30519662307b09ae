"""One file for each kind of state."""
