"""nutpie, which calls two C functions: loops that XLA runs where it can, and else Python code."""
