import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxlinker as jl
from jaxlinker.numerics.cpu.device import platform
from tests.linker.meshes import share, spread

EXAMPLE = Path(__file__).parents[3] / "examples" / "sharded.py"
table, labels = jl.tensor("table", "float64", (None,)), jl.tensor("labels", "int64", (None,))
TABLE, LABELS = np.array([1.0, 2.0, 3.0]), np.array([0, 2, 1, 1, 0, 2])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_arguments_and_state_stay_sharded(kind):
    total = jl.shared(spread(np.ones(6), "rows", kind=kind), "total")
    f = jl.function([table, labels], total.sum(), updates={total: total + table[labels]})
    rows = spread(LABELS, "rows", kind=kind)
    assert [float(f(TABLE, rows)) for _ in range(2)] == [6, 18]
    assert share(f.state["total"]) == (3,) and f.state["total"].sharding.mesh == rows.sharding.mesh
    with pytest.raises(IndexError, match="index 5"):
        f(TABLE, spread(np.array([0, 0, 0, 0, 0, 5]), "rows", kind=kind))
    np.testing.assert_array_equal(f.state["total"], 1 + 2 * TABLE[LABELS])
    assert "on P('rows'" in str(jl.function([labels], labels).explain(rows))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_stages_and_an_ambient_mesh(kind):
    f = jl.function([table, labels], [table[jl.unique(labels)], table[labels] * 2])
    rows = spread(LABELS, "rows", kind=kind)
    with jax.set_mesh(rows.sharding.mesh):
        results = [f(TABLE, rows), f(TABLE, LABELS)]
    for found, doubled in [*results, f(TABLE, rows), f(TABLE, LABELS)]:
        np.testing.assert_array_equal(found, TABLE)
        np.testing.assert_array_equal(doubled, TABLE[LABELS] * 2)


def test_each_placement_gets_its_own_program(tmp_path):
    f = jl.function([table, labels], table[labels])
    f.export(tmp_path / "f", TABLE, spread(LABELS, "rows"))
    second = jax.devices("cpu")[1]
    for g in (f, jl.load(tmp_path / "f")):
        assert len(g(TABLE, LABELS).devices()) == 1
        assert share(g(TABLE, spread(LABELS, "rows"))) == (3,)
        with jax.default_device(second):
            assert g(TABLE, LABELS).devices() == {second}
        with jax.enable_x64(True):
            result = g(TABLE, jax.device_put(LABELS, second))
        assert result.devices() == {second}
        np.testing.assert_array_equal(result, TABLE[LABELS])


def test_a_stage_is_traced_for_the_platform_of_its_arguments(monkeypatch):
    class Noting(jl.Op):
        pass

    seen = []
    jl.jax_funcify.register(Noting)(lambda op: lambda x: seen.append(platform()) or x + 1)
    f, cpu = jl.function([table], Noting()(table)), jax.devices("cpu")[0]
    seen.clear()  # Building the node has traced it too.
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    for n in (5, 6, 7):  # The last is traced with symbolic sizes.
        with jax.enable_x64(True):
            np.testing.assert_array_equal(f(jax.device_put(np.zeros(n), cpu)), np.ones(n))
    np.testing.assert_array_equal(f(spread(np.zeros(6), "rows")), np.ones(6))
    assert seen == ["cpu"] * 4 and platform() == "gpu"


def test_two_processes_agree_with_one():
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "1"}
    output = subprocess.check_output([sys.executable, EXAMPLE], env=environment, timeout=300)
    example = runpy.run_path(str(EXAMPLE))
    data = list(map(np.concatenate, zip(*map(example["read_share"], range(2)))))
    f, point = example["log_density"](), example["POINT"]
    with jax.enable_x64(True):
        logp, gradient = jax.jit(jax.value_and_grad(f.jax_fn))(point, *data)
    reports = list(map(json.loads, output.splitlines()))
    assert [report["rank"] for report in reports] == [0, 1]
    for report in reports:
        assert report["rows held"] == len(data[0]) // 2
        np.testing.assert_allclose(report["logp"], logp, rtol=1e-12)
        np.testing.assert_allclose(report["gradient"], gradient, rtol=1e-10)
        assert report["bad label"].startswith("index 7 is out of bounds")
