import os

# The reference, PyTensor's Python mode, needs no C compiler and starts faster without one.
# A rewrite that fails would otherwise only be logged.
os.environ.setdefault("PYTENSOR_FLAGS", "cxx=,on_opt_error=raise")

# Tests leave the user's cache of compiled code alone, and so do the processes that they start.
os.environ["JAXLINKER_CACHE_DIR"] = ""

# A mesh needs more than one device.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
