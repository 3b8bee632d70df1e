"""Files for later processes."""
