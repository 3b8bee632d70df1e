"""A translated program with its arguments, state and results."""
