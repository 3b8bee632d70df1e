"""What differs between versions of PyTensor, and must come out the same on all."""

import numpy as np
import pytensor.tensor as pt
import pytest
from pytensor import ifelse
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import vectorize_graph
from pytensor.raise_op import Assert

from tests.pytensor_.compare import before, compare, compare_errors, compile_natively

MATRIX = np.random.default_rng(0).normal(size=(3, 4))


def checked_log(x):
    return pt.log(Assert("positive")(x, x > 0))


def test_a_check_fires_only_in_the_branch_that_is_taken():
    x, limit = pt.dscalars("x", "limit")
    y = ifelse(x > limit, checked_log(x), x)
    compare([x, limit], y, [-1.0, 0.0], [2.0, 0.0])
    compare_errors([x, limit], y, [-1.0, -2.0])


def test_nested_branches_guard_the_work_that_they_share():
    x, y = pt.dscalars("x", "y")
    log = checked_log(x)
    result = ifelse(y > 0, ifelse(x > 0, log, y), ifelse(x > 1, 2 * log, -y))
    compare([x, y], result, *([a, b] for a in (-1.0, 0.5, 2.0) for b in (-3.0, 3.0)))


def test_branches_on_one_condition_guard_the_work_that_they_share():
    x = pt.dscalar("x")
    log, positive = checked_log(x), x > 0
    result = ifelse(positive, pt.sin(log), x) + ifelse(positive, pt.cos(log), -2 * x)
    compare([x], result, [-1.0], [2.0])


def test_a_branch_that_reads_another_on_the_same_condition():
    x = pt.dscalar("x")
    positive = x > 0
    first = ifelse(positive, checked_log(x), x)
    second = ifelse(positive, pt.sin(first), pt.cos(first))
    compare([x], [first, second], [-1.0], [2.0])


def test_sorting_along_each_axis():
    x, stack = pt.dmatrix("x"), pt.dtensor3("stack")
    outputs = [f(x, axis) for f in (pt.sort, pt.argsort) for axis in (0, 1, -2, None)]
    outputs += [*vectorize_graph(outputs, {x: stack}), pt.grad(pt.sort(x, 0)[0].sum(), x)]
    compare([x, stack], outputs, [MATRIX, np.stack([MATRIX, -MATRIX])])


def test_only_the_derivative_of_logsumexp_is_taken_for_it():
    x, a = pt.dmatrices("x", "a")
    g, b, c = pt.dvectors("g", "b", "c")
    total = pt.logsumexp(x, axis=1)
    gradient = pt.grad(None, x, known_grads={total: g})
    nodes = compile_natively([x, g], gradient).maker.fgraph.apply_nodes
    assert not any(str(node.op) == "Exp" for node in nodes)
    lookalike = OpFromGraph([a, b, c], [a * (b + c)[:, None]])(x, total, g)
    compare([x, g], [gradient, lookalike], [MATRIX, np.arange(3.0)])


@pytest.mark.skipif(not before("3.4"), reason="PyTensor declares them complex from 3.4 on")
def test_complex_eigenvectors_that_are_declared_real_are_refused():
    a, hermitian = pt.zmatrix("a"), np.array([[2, 1j], [-1j, 3]])
    values, vectors = pt.linalg.eigh(a)
    compare([a], values, [hermitian])
    with pytest.raises(NotImplementedError, match="PyTensor 3.4"):
        compile_natively([a], vectors)(hermitian)
