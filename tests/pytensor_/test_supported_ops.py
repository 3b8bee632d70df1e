import runpy
from pathlib import Path


def test_the_table_in_the_docs_matches_the_registry():
    script = runpy.run_path(str(Path(__file__).parents[2] / "docs/supported_ops.py"))
    assert script["PAGE"].read_text() == script["page"](), "run python docs/supported_ops.py"
