"""One file that holds a compiled function, and runs where only jaxlinker and JAX are installed."""
