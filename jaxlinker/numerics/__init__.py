"""Numerical routines on JAX arrays. Knows nothing of graphs."""
