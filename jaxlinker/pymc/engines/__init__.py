"""The samplers. Each takes a `Posterior`, but PyMC's own, which compile through the mode."""
