"""A pytest plugin for PyTensor's own tests: what a test compiles and calls also runs in our mode.

The test sees only the results of the mode that it asked for, and whether it passes does not matter.
Each test that compared something adds a line to the file that ``SHADOW_LOG`` names.
"""

import copy
import functools
import json
import os
import sys
import warnings
import zlib

import numpy as np
import pytensor
import pytest
import scipy.sparse
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType

import jaxlinker.pytensor  # noqa: F401

FUNCTIONS_PER_TEST, CALLS_PER_FUNCTION = 4, 2
CALLERS = ("tests.", "pytensor.gradient", "pytensor.graph.basic")
compile_function = pytensor.function


class Test:
    """The running test. Each of its `comparisons` is a difference or None, and the mode's error."""

    def __init__(self):
        self.functions, self.comparisons, self.is_comparing = 0, [], False


test = Test()


def assert_close(got, wanted, is_random):
    if scipy.sparse.issparse(wanted):
        got, wanted = got.toarray(), wanted.toarray()
    if isinstance(wanted, list):
        for pair in zip(got, wanted, strict=True):
            assert_close(*pair, is_random)
        return
    got, wanted = np.asarray(got), np.asarray(wanted)
    assert got.shape == wanted.shape, f"shape {got.shape} for {wanted.shape}"
    if wanted.dtype.kind in "fc" or is_random:
        assert got.dtype == wanted.dtype, f"{got.dtype} for {wanted.dtype}"
    if is_random:
        return
    if wanted.dtype.kind in "fc":
        tolerance = np.finfo(wanted.dtype).eps ** 0.5
        scale = np.max(abs(wanted), initial=1, where=np.isfinite(wanted))
        np.testing.assert_allclose(got, wanted, tolerance, tolerance * scale)
    else:
        np.testing.assert_array_equal(got, wanted)


def headline(error):
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


class Shadow:
    """Stands in for a compiled function."""

    def __init__(self, reference, outputs, compile_ours):
        self.reference, self.compile_ours = reference, functools.cache(compile_ours)
        self.is_single = not isinstance(outputs, list | tuple)
        variables = [getattr(y, "variable", y) for y in ([outputs] if self.is_single else outputs)]
        self.are_random = [
            any(isinstance(v.type, RandomType) for v in ancestors([y])) for y in variables
        ]
        self.calls = 0

    def __getattr__(self, name):
        return getattr(object.__getattribute__(self, "reference"), name)

    def __call__(self, *args, **kwargs):
        self.calls += 1
        if test.is_comparing or self.calls > CALLS_PER_FUNCTION:
            return self.reference(*args, **kwargs)
        test.is_comparing = True
        try:
            return self.compared(args, kwargs)
        finally:
            test.is_comparing = False

    def ours(self, args, kwargs):
        """Return our result and error, and leave the arguments and shared variables alone."""
        before = {v: v.get_value() for v in self.reference.get_shared()}
        try:
            with warnings.catch_warnings(action="ignore"):
                return self.compile_ours()(*copy.deepcopy(args), **copy.deepcopy(kwargs)), None
        except Exception as error:
            return None, error
        finally:
            for variable, value in before.items():
                variable.set_value(value)

    def compared(self, args, kwargs):
        got, error = self.ours(args, kwargs)
        try:
            wanted = self.reference(*args, **kwargs)
        except Exception as expected:
            test.comparisons.append((None if error else f"no {headline(expected)}", expected))
            raise
        try:
            if error is None:
                both = ([got], [wanted]) if self.is_single else (got, wanted)
                for triple in zip(*both, self.are_random, strict=True):
                    assert_close(*triple)
        except Exception as difference:
            error = difference
        test.comparisons.append((error and headline(error), None))
        return wanted


def function(inputs, outputs=None, mode=None, **options):
    reference = compile_function(inputs, outputs, mode=mode, **options)
    from_test = sys._getframe(1).f_globals["__name__"].startswith(CALLERS)
    is_plain = outputs is not None and not isinstance(outputs, dict)
    if test.is_comparing or test.functions >= FUNCTIONS_PER_TEST or not (from_test and is_plain):
        return reference
    test.functions += 1
    ours = functools.partial(compile_function, inputs, outputs, mode="JAXLINKER", **options)
    return Shadow(reference, outputs, ours)


def pytest_configure():
    for name, module in list(sys.modules.items()):
        if name.split(".")[0] == "pytensor" and vars(module).get("function") is compile_function:
            module.function = function


def pytest_collection_modifyitems(items):
    every = int(os.environ["SHADOW_EVERY"])
    items[:] = [item for item in items if zlib.crc32(item.nodeid.encode()) % every == 0]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    global test
    test, escaped = Test(), None
    try:
        return (yield)
    except Exception as error:
        escaped = error
        raise
    finally:
        # An error of the reference that the test did not expect leaves nothing to compare with.
        found = [text for text, error in test.comparisons if error is None or error is not escaped]
        if found:
            with open(os.environ["SHADOW_LOG"], "a") as log:
                print(json.dumps([item.nodeid, next(filter(None, found), None)]), file=log)
