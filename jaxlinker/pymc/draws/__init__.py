"""Functions that PyMC calls once for each draw, run for many draws at a time."""
