"""Every Python block of the manual runs, and prints what the text block after it shows.

Each page runs in a process of its own, as this file: a page may register lowerings or `install`.
Then it runs in a second one, which finds on disk what the first has compiled.
"""

import contextlib
import gc
import importlib.util
import io
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\s*^```text\n(.*?)^```\n)?", re.S | re.M)
PAGES = [
    p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in p.read_text()
]


def needs(page):
    code = "".join(block for block, _ in BLOCK.findall(page.read_text()))
    names = "pytensor", "pymc", "torch", "transformers"
    return [name for name in names if re.search(rf"(import .*|from ){name}", code)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: "-".join([page.stem, *needs(page)]))
def test_examples(page, tmp_path, empty_cache):
    if missing := [name for name in needs(page) if not importlib.util.find_spec(name)]:
        pytest.skip(f"needs {missing}")
    for name in ("cold", "warm"):
        (tmp_path / name).mkdir()
        subprocess.run([sys.executable, __file__, page], check=True, cwd=tmp_path / name)
        assert any(empty_cache.rglob("*.*")), "nothing was stored"


@pytest.mark.parametrize(
    ("name", "pattern"),
    [("architecture", r"`(\w+/[\w/.]*)`"), ("performance", r"benchmarks/\w+\.\w+")],
)
def test_the_files_that_a_page_names_exist(name, pattern):
    paths = re.findall(pattern, (ROOT / "docs" / f"{name}.md").read_text())
    found = [any((base / p).exists() for base in (ROOT, ROOT / "jaxlinker")) for p in paths]
    assert paths and [p for p, exists in zip(paths, found) if not exists] == []


def run(page):
    namespace = {"__name__": "__main__"}
    for number, (code, expected) in enumerate(BLOCK.findall(page.read_text()), 1):
        script = Path("example.py" if number == 1 else f"example{number}.py")
        script.write_text(code)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(code, script, "exec"), namespace)
        if printed.getvalue().split() != expected.split():
            sys.exit(f"{page.name}, block {number}, printed:\n{printed.getvalue()}")


if __name__ == "__main__":
    gc.set_threshold(20_000)  # As in conftest.py.
    from jaxlinker.linker.cache import folder

    folder.MIN_SECONDS = 0  # What is stored must not depend on the machine's speed.
    run(Path(sys.argv[1]))
