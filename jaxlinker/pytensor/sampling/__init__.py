"""`pm.sample` with nutpie, on compiled code that the sampler calls without Python."""
