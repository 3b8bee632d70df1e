import runpy
from pathlib import Path

import pytest

from tests.pytensor_.compare import before


@pytest.mark.skipif(before("3.4"), reason="the table lists the Ops of the newest PyTensor")
def test_the_table_in_the_docs_matches_the_registry():
    script = runpy.run_path(str(Path(__file__).parents[2] / "docs/supported_ops.py"))
    assert script["PAGE"].read_text() == script["page"](), "run python docs/supported_ops.py"
