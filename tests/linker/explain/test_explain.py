import shutil
import warnings
from xml.etree import ElementTree

import jax
import numpy as np
import pytest

import jaxlinker as jl

x, n = jl.tensor("x", "float64", (None,)), jl.scalar("n", "int64")
X = np.array([3.0, -1.0, 2.0])
needs_dot = pytest.mark.skipif(shutil.which("dot") is None, reason="needs Graphviz's dot")


class Reversed(jl.Op):
    def perform(self, node, inputs, output_storage):
        output_storage[0][0] = inputs[0][::-1]

    def __repr__(self):
        return "Reversed"


def line_with(text, part):
    return next(line for line in text.splitlines() if part in line)


def words(explanation):
    drawing = ElementTree.fromstring(explanation._repr_svg_())
    return [element.text for element in drawing.iter("{http://www.w3.org/2000/svg}text")]


@pytest.fixture(scope="module")
def mixed():
    calls = jl.shared(0, "calls")
    with pytest.warns(jl.FallbackWarning):
        f = jl.function(
            [x, n],
            [jl.eye(n) * x[calls], jl.sort(x[x > 0]), Reversed()(x)],
            updates={calls: calls + 1},
        )
    f(X, 1), f(X, 2)
    return f, f.explain(X, 2)


def test_nodes_show_their_shapes_dtypes_and_lines(mixed):
    line = line_with(str(mixed[1]), "multiply")
    assert "float64[2, 2], float64[] -> float64[2, 2]" in line and "test_explain.py:" in line


def test_compile_time_values_cuts_fallbacks_and_checks_name_their_nodes(mixed):
    text = str(mixed[1])
    assert "Eye" in line_with(text, "compile-time value 2")
    assert "compile-time" not in line_with(text, "  x ")
    assert "Index" in line_with(text, "has a shape that depends on data")
    assert "Reversed" in text.partition("Python fallbacks\n")[2]
    assert "Index" in line_with(text, "IndexError: index ... is out of bounds")


def test_it_says_why_it_recompiled_and_changes_nothing(mixed):
    f, explanation = mixed
    assert "argument 'n' went from 1 to 2, and node Eye" in str(explanation)
    assert int(f.state["calls"]) == 2


def test_estimates_are_xlas():
    a = jl.tensor("a", "float32", (200, 200))
    line = line_with(str(jl.function([a], a @ a).explain(np.ones((200, 200), "float32"))), "flops")
    assert f"{2 * 200**3:,} flops" in line and "outputs 160 kB" in line


def test_inner_graphs_and_their_checks_are_listed_once():
    total, _ = jl.scan(lambda c, i: (c + x[i], None), 0.0, jl.arange(3) + n)
    text = str(jl.function([x, n], total).explain(X, 0))
    assert text.count("IndexError") == 1 and "1 run-time check," in text
    assert line_with(text, "Index ").index("Index ") > line_with(text, "Scan").index("Scan")


def test_a_call_that_fails_is_explained():
    assert "IndexError: index 7" in str(jl.function([x, n], x[n]).explain(X, 7))
    text = str(jl.function([x], jl.exp(x @ x[1:])).explain(X))
    assert "not aligned" in text and "not reached" in line_with(text, "#2  exp")


@needs_dot
def test_names_stay_text(tmp_path):
    y = jl.scalar('a"b <i>&\\N\nc', "float64")
    explanation = jl.function([y], y + 1).explain(1.0)
    assert 'a"b <i>&\\N\\nc' in words(explanation) and 'a"b <i>&\\N\\nc' in str(explanation)
    explanation.save(tmp_path / "graph.png")
    assert (tmp_path / "graph.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match=".svg"):
        explanation.save(tmp_path / "graph.txt")


@needs_dot
def test_a_large_graph_stays_readable_and_keeps_what_matters():
    y = x
    for i in range(300):
        y = jl.sin(y) + (jl.eye(n).sum() if i == 150 else jl.shared(1.0))
    explanation = jl.function([x, n], y).explain(X, 2)
    assert explanation._repr_svg_().count('class="node"') < 25
    assert any("Eye" in word for word in words(explanation))
    assert len(str(explanation).splitlines()) < 150 < 600 < len(explanation.text(None).splitlines())


def test_nodes_carry_their_names_into_the_profiler():
    y = jl.tensor("y", "float32", (3,))
    rate = jl.exp(y)
    rate.name = "rate"
    compiled = jax.jit(jl.function([y], rate).jax_fn).lower(np.ones(3, "float32")).compile()
    assert "rate = exp" in compiled.as_text()


def test_recompiling_warns_once_and_names_the_argument():
    f = jl.function([x, n], x + n, pad=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in range(24):
            f(np.ones(size), size)
    (warning,) = caught
    assert warning.category is jl.RecompileWarning and warning.filename == __file__
    assert "argument 'x' keeps changing" in str(warning.message)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jl.exp(jl.log(x) * 2), r"(?s)made a NaN.*node log.*lambda: jl.exp\(jl.log"),
        (lambda: jl.exp(x * 1e3) + 1, "(?s)made an infinity.*node exp"),
        (lambda: jl.where(x > 0, x, -np.inf).sum(), "(?s)made an infinity.*node where"),
        (lambda: jl.scan(lambda c, v: (c + jl.sqrt(v), None), 0.0, x)[0], "(?s)NaN.*node sqrt"),
        (lambda: jl.log(jl.unique(x)), "(?s)NaN.*node log"),
        (lambda: jl.log(x[x < 3]).sum(), "(?s)NaN.*node log"),
        (lambda: x + jl.log(jl.constant(-1.0)), "(?s)NaN.*node log"),
    ],
)
def test_debug_nans_finds_the_first_node(build, message):
    f = jl.function([x], build(), checks=False)
    with jl.debug_nans(), pytest.raises(FloatingPointError, match=message):
        f(X)
    assert not np.isfinite(f(X)).all()


def test_debug_nans_passes_finite_results_and_blames_arguments():
    f = jl.function([x], jl.where(x > 0, jl.log(x), 0.0) + x)
    with jl.debug_nans():
        assert np.isfinite(f(X)).all()
        with pytest.raises(FloatingPointError, match="NaN in the result came from argument 'x'"):
            f(np.array([1.0, np.nan, 2.0]))
