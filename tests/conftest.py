import os
import signal
from collections import Counter

import pytest

# The reference, PyTensor's Python mode, needs no C compiler and starts faster without one.
# A rewrite that fails would otherwise only be logged.
os.environ.setdefault("PYTENSOR_FLAGS", "cxx=,on_opt_error=raise")

# Tests leave the user's cache of compiled code alone, and so do the processes that they start.
os.environ["JAXLINKER_CACHE_DIR"] = ""

# A shell's background job ignores Ctrl-C, and the tests that send one would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)

# A mesh needs more than one device.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a halved table, the first of one pair is quick, and the second of the next."""
    seen = Counter()
    for item in items:
        if item.get_closest_marker("halved") and not item.get_closest_marker("slow"):
            if seen[item.function] % 4 in (1, 2):
                item.add_marker("slow")
            seen[item.function] += 1


def pytest_collection_finish():
    """PyTensor's stock backend turns 64 bits on as some test module imports it."""
    import jax

    jax.config.update("jax_enable_x64", False)


@pytest.fixture
def strict_jax():
    """Settings with which JAX's users catch their own slips. No direct call may depend on them."""
    import jax

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


@pytest.fixture(autouse=True)
def precision_is_restored():
    """PyTensor's stock backend turns 64 bits on for the process as it is imported."""
    import jax

    before = jax.config.jax_enable_x64
    yield
    if jax.config.jax_enable_x64 != before:
        jax.config.update("jax_enable_x64", before)
