import os

# The reference, PyTensor's Python mode, needs no C compiler and starts faster without one.
os.environ.setdefault("PYTENSOR_FLAGS", "cxx=")
