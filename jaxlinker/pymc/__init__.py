"""PyMC's samplers on jaxlinker: a model becomes a `Posterior`, and an engine draws from that."""
