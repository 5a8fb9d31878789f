"""Records, transitions and decisions. Nothing here does I/O."""
