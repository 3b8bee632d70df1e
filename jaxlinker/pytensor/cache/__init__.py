"""Rewritten graphs, kept for later processes."""
