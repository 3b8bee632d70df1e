"""Lowering for CUDA, which needs no GPU."""

from unittest import mock

import jax


def as_on_a_gpu():
    """Make rewrites and lowerings choose the forms that they choose off the CPU."""
    return mock.patch.object(jax, "default_backend", lambda: "gpu")


def assert_lowers(function, *args, full_precision=True):
    """Assert that no part is left to the host, and no product of float32 to TensorFloat."""
    text = jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    assert "lapack" not in text and "callback" not in text
    products = [line for line in text.splitlines() if "dot_general" in line and "f32>" in line]
    assert not full_precision or [line for line in products if "HIGHEST" not in line] == []
