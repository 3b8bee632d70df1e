"""The import rule of docs/architecture.md, as far as import-linter cannot state it."""

import ast
import graphlib
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "jaxlinker"
# Public, despite their look: named tuples have these, and `sys` documents the last.
DOCUMENTED = {"_replace", "_fields", "_asdict", "_make", "_getframe"}
FOLDERS_WITH_UPSTREAM = ["linker", "pytensor", "pymc", "pymc.draws", "pymc.engines", "torch"]


def name_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


MODULES = {name_of(path): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def imports(nodes):
    """Yield the full name of each thing imported, and the name that it is bound to."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((a.name, a.asname or a.name.partition(".")[0]) for a in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((f"{node.module}.{a.name}", a.asname or a.name) for a in node.names)


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def root_of(node):
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return getattr(node, "id", None)


def our_private_names():
    """What the package itself defines: methods, fields, and attributes set on `self`."""
    for node in (node for tree in MODULES.values() for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.ClassDef):
            fields = (n for line in node.body for n in ast.walk(line) if isinstance(n, ast.Name))
            yield from (n.id for n in fields if isinstance(n.ctx, ast.Store))
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            if root_of(node) == "self":
                yield node.attr


def breaches(tree, ours):
    foreign = {b: n for n, b in imports(ast.walk(tree)) if not n.startswith("jaxlinker")}
    for name, _ in imports(ast.walk(tree)):
        if not name.startswith("jaxlinker") and any(map(is_private, name.split("."))):
            yield name
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            theirs = root_of(node) in foreign
            # The names of PyTorch's operators are all open to translations, and many start so.
            is_operator = ast.unparse(node.value).endswith("aten")
            if is_private(node.attr) and node.attr not in DOCUMENTED and not is_operator:
                if theirs or node.attr not in ours:
                    yield ast.unparse(node)
            elif theirs and not isinstance(node.ctx, ast.Load):
                yield f"{ast.unparse(node)} = ..."
        elif isinstance(node, ast.Call) and node.args:
            patches = ast.unparse(node.func).endswith(("setattr", "patch.object", "patch.dict"))
            if patches and root_of(node.args[0]) in foreign:
                yield ast.unparse(node)


def test_only_upstream_files_touch_what_is_private_to_others():
    ours = set(our_private_names())
    found = {name: sorted(set(breaches(tree, ours))) for name, tree in MODULES.items()}
    allowed = {f"jaxlinker.{name}.upstream" for name in FOLDERS_WITH_UPSTREAM}
    assert {name: uses for name, uses in found.items() if uses and name not in allowed} == {}


@pytest.mark.parametrize(
    "code",
    [
        "from jax._src import core",
        "from torch.utils import _pytree",
        "import jax\njax._src.core",
        "def f(program): return program._guards_code",
        "import pymc as pm\npm.sample = None",
        "import pymc\nsetattr(pymc, 'sample', None)",
    ],
)
def test_a_breach_is_found(code):
    assert list(breaches(ast.parse(code), set()))


def test_no_modules_import_each_other():
    def module_of(name):
        return name if name in MODULES else name.rpartition(".")[0]

    graph = {
        name: {module_of(n) for n, _ in imports(ast.walk(tree))} & MODULES.keys() - {name}
        for name, tree in MODULES.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)
