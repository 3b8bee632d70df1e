import importlib.util

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("pymc") else ["*"]


@pytest.fixture(autouse=True)
def new_process(empty_cache):
    """Forget what earlier tests have compiled."""
    from jaxlinker.linker.cache import store

    store.clear_memory()
