"""Workarounds for the CPU backend of XLA, and the test of when they apply."""
