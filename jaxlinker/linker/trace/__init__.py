"""From a stage to JAX operations."""
