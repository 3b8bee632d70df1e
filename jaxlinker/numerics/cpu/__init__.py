"""Workarounds for XLA's CPU backend. They apply where `device.tunable` says so."""
