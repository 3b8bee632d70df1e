"""Compile a symbolic graph into one jitted JAX callable."""
