import copy
import gzip
import importlib.util
import io
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from jaxlinker import pickles, released
from tests.released import functions

HERE = Path(__file__).parent
KINDS = [
    "native",
    *(
        pytest.param(
            kind, marks=pytest.mark.skipif(not importlib.util.find_spec(needed), reason="")
        )
        for kind, needed in [("pytensor", "pymc"), ("torch", "torch")]
    ),
]


def assert_same(found, expected):
    for call, expected_call in zip(found, expected, strict=True):
        for y, z in zip(call, expected_call, strict=True):
            np.testing.assert_allclose(y, z, rtol=1e-5, atol=1e-6, strict=True)


def open_all(path):
    for stored, arguments, expected in pickle.loads(gzip.decompress(path.read_bytes())).values():
        assert_same(functions.results(pickle.loads(stored), arguments), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_the_pickles_of_a_release_open_in_a_new_process(kind):
    if kind == "pytensor":  # PyTensor's own pickles do not open in its earlier versions.
        pytest.importorskip("pytensor", minversion="3.4")
    paths = list(HERE.glob(f"*-{kind}.pickle.gz"))
    assert paths
    for path in paths:
        code = f"from {__name__} import *; open_all(Path({str(path)!r}))"
        subprocess.run([sys.executable, "-c", code], check=True, cwd=HERE.parents[1])


class Noting(pickle.Unpickler):
    def find_class(self, module, name):
        self.names.add(f"{module}.{name}")
        return super().find_class(module, name)


@pytest.mark.parametrize("kind", KINDS)
def test_new_pickles_name_nothing_private(kind):
    for function, arguments in getattr(functions, kind)().values():
        reader = Noting(io.BytesIO(pickle.dumps(function)))
        reader.names = set()
        twin = reader.load()
        ours = {name for name in reader.names if name.startswith("jaxlinker")}
        # PyTorch's tree of the arguments holds this class itself, so it must stay where it is.
        ours.discard("jaxlinker.torch.capture.caches.Held")
        assert ours <= {"jaxlinker.pickles.restore", "jaxlinker.pickles.restore_blank"}
        if hasattr(function, "state"):
            deep = copy.deepcopy(function)
            assert_same(functions.results(deep, arguments), functions.results(twin, arguments))


@pytest.mark.parametrize("kind", KINDS)
def test_every_moved_name_has_a_class(kind):
    for module, names in released.MOVED.items():
        if module.partition(".")[0] == {"native": "linker"}.get(kind, kind):
            for name in names:
                assert isinstance(getattr(sys.modules[f"jaxlinker.{module}"], name), type)


def test_a_pickle_from_a_later_release_says_so():
    with pytest.raises(ValueError, match="'Teleport', which needs a newer jaxlinker"):
        pickles.restore("Teleport")
