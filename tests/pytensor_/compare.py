"""Comparing jaxlinker with PyTensor's Python mode."""

import copy
import warnings

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.sparse
from packaging.version import Version

import jaxlinker as jl
import jaxlinker.pytensor
from jaxlinker.testing import check_lowering

REFERENCE = "FAST_COMPILE"


def before(version):
    """Whether PyTensor is older than this."""
    return Version(pytensor.__version__) < Version(version)


def symbolic(*arrays):
    """Return inputs for arrays. Only lengths of one are declared."""
    arrays = map(np.asarray, arrays)
    return [
        pt.tensor(f"x{i}", dtype=a.dtype.name, shape=[1 if n == 1 else None for n in a.shape])
        for i, a in enumerate(arrays)
    ]


def assert_same(actual, expected, rtol=None):
    if isinstance(expected, list):
        for got, want in zip(actual, expected, strict=True):
            assert_same(got, want, rtol)
        return
    if scipy.sparse.issparse(expected):
        assert actual.format == expected.format
        actual, expected = actual.toarray(), expected.toarray()
    expected = np.asarray(expected)
    rtol = rtol or (1e-9 if expected.real.dtype == "float64" else 1e-5)
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=rtol / 100, strict=True)


def compile_natively(inputs, outputs, **options):
    """Compile in the mode JAXLINKER, and fail if an Op would run as Python code."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", jl.FallbackWarning)
        return pytensor.function(inputs, outputs, mode="JAXLINKER", **options)


def compare(inputs, outputs, *calls, rtol=None):
    """Call one compiled function with each list of arguments, beside the reference."""
    reference = pytensor.function(inputs, outputs, mode=REFERENCE, on_unused_input="ignore")
    ours = compile_natively(inputs, outputs, on_unused_input="ignore")
    for args in calls:
        assert_same(ours(*copy.deepcopy(args)), reference(*copy.deepcopy(args)), rtol)


def compare_errors(inputs, outputs, args):
    """Assert that a call raises the class that the reference raises. Return our exception."""
    with pytest.raises(Exception) as expected:
        pytensor.function(inputs, outputs, mode=REFERENCE, on_unused_input="ignore")(*args)
    ours = compile_natively(inputs, outputs, on_unused_input="ignore")
    with pytest.raises(expected.type) as caught:
        ours(*args)
    return caught.value


def compare_transformed(build, *args, fallback=False, **options):
    """Check ``build(*inputs)`` directly and under jit, vmap and grad, with `check_lowering`."""
    inputs = symbolic(*args)
    outputs = build(*inputs)
    reference = pytensor.function(inputs, outputs, mode=REFERENCE, on_unused_input="ignore")
    ours = jaxlinker.pytensor.link(inputs, outputs, fallback=fallback)
    check_lowering(ours, reference, *args, **options)
