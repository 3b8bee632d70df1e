import jax
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from jaxlinker.pytensor import link
from jaxlinker.pytensor.resident import Resident
from tests.linker.meshes import spread


@pytest.fixture
def off_the_cpu():
    """A mesh takes the path of a GPU."""
    with jax.set_mesh(jax.make_mesh((1,), ("d",))):
        yield


@pytest.mark.parametrize("order", "CF")
def test_an_update_in_place_by_another_mode_is_seen(off_the_cpu, order):
    weights = pytensor.shared(np.zeros((100, 100), order=order), borrow=True)
    in_place = pytensor.Mode("py", "fast_run")
    step = pytensor.function(
        [], [], updates={weights: pt.inc_subtensor(weights[7, 3], 1)}, mode=in_place
    )
    readers = pytensor.function([], weights.sum(), mode="JAXLINKER"), link([], weights.sum())
    array = weights.get_value(borrow=True)
    for count in range(3):
        assert [float(f()) for f in readers] == [count, count]
        step()
    assert weights.get_value(borrow=True) is array


def test_sharded_state_follows_an_edit_in_place():
    weights = pytensor.shared(np.zeros(4), "weights")
    f = link([], weights.sum())
    f.state = {"weights": spread(np.ones(4), "rows")}
    weights.get_value(borrow=True)[0] = 5
    assert float(f()) == 8 and len(f.state["weights"].devices()) == 2


def test_unchanged_contents_are_not_sent_again(off_the_cpu):
    resident = Resident([np.full(10_000, np.nan)])
    assert isinstance(resident.read(), jax.Array) and resident.read() is resident.read()
