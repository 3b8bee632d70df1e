"""From JAX operations to machine code."""
