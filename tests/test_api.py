import re
from pathlib import Path

import jaxlinker as jl


def test_the_reference_names_all_that_is_public():
    page = (Path(__file__).parents[1] / "docs/api.md").read_text()
    assert [name for name in jl.__all__ if not re.search(rf"(`|jl\.){name}\b", page)] == []
