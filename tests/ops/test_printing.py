import textwrap

import jax.numpy as jnp
import numpy as np

import jaxlinker as jl


def test_a_graph_with_state_and_a_loop():
    x, rate = jl.tensor("x", "float32", (None, 3)), jl.shared(np.float32(0.5), "rate")
    last, _ = jl.scan(lambda c, row: (c * rate + row @ np.ones((3, 3), "f"), None), x[0], x[1::2])
    assert str(jl.softmax(last[..., None], axis=0)) == textwrap.dedent("""\
        input x: float32[?, 3]
        shared rate: float32[]
        t1: float32[3] = x[0]
        t2: float32[?, 3] = x[1::2]
        t3: float32[3] = scan(t1, t2, rate, n_carries=1, n_sequences=1)
          body:
            input t4: float32[3]
            input t5: float32[3]
            input rate1: float32[]
            t6: float32[3] = multiply(t4, rate1)
            t7: float32[3] = matmul(t5, <float32[3, 3]>)
            t8: float32[3] = add(t6, t7)
            return t8
        t9: float32[3, 1] = t3[..., None]
        t10: float32[3, 1] = softmax(t9, axis=(0,))
        return t10""")


def test_names_stay_distinct_and_on_their_line():
    a, b, c = jl.scalar("t1"), jl.scalar("t1"), jl.scalar("a\nreturn b")
    lines = str(a + b + c).splitlines()
    assert lines[2:] == [
        r"input 'a\nreturn b': float64[]",
        "t2: float64[] = add(t1, t11)",
        r"t3: float64[] = add(t2, 'a\nreturn b')",
        "return t3",
    ]


def test_a_function_lists_its_graph():
    x = jl.scalar("x")
    assert str(jl.function([x], [-x, x])).splitlines()[1:] == [
        "t1: float64[] = negative(x)",
        "return t1, x",
    ]


def test_a_lifted_function_shows_its_arguments():
    y = jl.lift(jnp.concatenate)([jl.tensor("x", "int8", (2,))] * 2, axis=0)
    assert "t1: int8[4] = concatenate([x, x], axis=0)" in str(y)


def test_a_deep_graph():
    y = jl.scalar("x")
    for _ in range(3000):
        y = y + y
    assert len(str(y).splitlines()) == 3002
