"""Every public object is on an API page, names its parameters, and has an example that runs.

An example that registers something for the rest of its process runs in another one, as this file.
"""

import doctest
import importlib
import importlib.util
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlinker as jl

PAGES = "\n".join(p.read_text() for p in sorted(Path(__file__).parents[1].glob("docs/api-*.md")))
# A directive of mkdocstrings: the path of an object, and the indented options under it.
DIRECTIVE = re.compile(r"^::: (\S+)\n((?: +.*\n)*)", re.M)
LASTING = re.compile(r"\.(register|install|translates)\(")
# What users get from public functions, and never import.
RETURNED = {
    "jaxlinker": [
        "jaxlinker.linker.explain.explanation:Explanation",
        "jaxlinker.linker.load:LoadedFunction.zeros",
    ],
    "jaxlinker.torch": ["jaxlinker.torch.base:TorchFunction.seed"],
}
PACKAGES = [
    "jaxlinker",
    "jaxlinker.testing",
    *(f"jaxlinker.{name}" for name in ("pytensor", "torch") if importlib.util.find_spec(name)),
]


def exported(module, prefix):
    """Yield the full name and the value of all that a module lists, and that its modules do."""
    for name in module.__all__:
        value = getattr(module, name)
        if not inspect.ismodule(value):
            yield f"{prefix}.{name}", value
        elif value is not jl.ops:
            yield from exported(value, f"{prefix}.{name}")


def members(value):
    """Yield the public methods and properties that have a docstring, and so are on a page."""
    if value is jl.jax_funcify:
        yield "__call__", type(value).__call__
    for base in value.__mro__ if inspect.isclass(value) else ():
        for name, member in vars(base).items():
            is_public = name == "__call__" or not name.startswith("_")
            is_code = inspect.isfunction(member) or isinstance(member, property)
            if base.__module__.startswith("jaxlinker") and is_public and is_code and member.__doc__:
                yield name, member


def named_in(package):
    returned = {path.replace(":", "."): path for path in RETURNED.get(package, ())}
    found = dict(exported(importlib.import_module(package), package))
    return found | {name: pkgutil.resolve_name(path) for name, path in returned.items()}


def documented_in(package):
    """Return the public objects and their members, each under one name."""
    found = named_in(package)
    for name, value in list(found.items()):
        for member_name, member in members(value):
            if not any(member is other for other in found.values()):
                found[f"{name}.{member_name}"] = member
    return found


def docstring(value):
    return inspect.cleandoc(value.__doc__ or "")


def examples_in(package, lasting):
    """Return the names of the objects with examples. Instances that share a text count once."""
    texts = {docstring(value): name for name, value in reversed(documented_in(package).items())}
    return sorted(
        name
        for text, name in texts.items()
        if ">>>" in text and bool(LASTING.search(text)) == lasting
    )


def run_examples(name, value):
    """Run the examples of a docstring, and return the report of those that fail."""
    names = {"__name__": "__main__", "jl": jl, "np": np, "jax": jax, "jnp": jnp}
    test = doctest.DocTestParser().get_doctest(docstring(value), names, name, None, None)
    flags, report = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE, []
    doctest.DocTestRunner(verbose=False, optionflags=flags).run(test, out=report.append)
    return "".join(report)


if __name__ == "__main__":
    objects = documented_in(sys.argv[1])
    sys.exit("".join(run_examples(name, objects[name]) for name in sys.argv[2:]) or 0)

OBJECTS = {name: value for package in PACKAGES for name, value in documented_in(package).items()}
FUNCTIONS = [name for name, value in OBJECTS.items() if inspect.isfunction(value)]


@pytest.mark.parametrize("name", [n for p in PACKAGES for n in examples_in(p, lasting=False)])
def test_examples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if report := run_examples(name, OBJECTS[name]):
        pytest.fail(report, pytrace=False)


@pytest.mark.parametrize("package", [p for p in PACKAGES if examples_in(p, lasting=True)])
def test_examples_that_change_their_process(package, tmp_path, empty_cache):
    names = examples_in(package, lasting=True)
    subprocess.run([sys.executable, __file__, package, *names], check=True, cwd=tmp_path)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_has_an_example(name):
    """That of a method may be in the docstring of its class."""
    owner, _, method = name.rpartition(".")
    of_class = docstring(OBJECTS[owner]).partition(">>>")[2] if owner in OBJECTS else ""
    use = "(" if method == "__call__" else f".{method}("
    assert ">>>" in docstring(OBJECTS[name]) or use in of_class


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_names_its_parameters(name):
    """Each has a line under `Args:`, or is in backticks."""
    text = docstring(OBJECTS[name]).partition(">>>")[0]
    named = re.findall(r"^ +\**(\w+):", text, re.M) + re.findall(r"`\**(\w+)`", text)
    parameters = inspect.signature(OBJECTS[name]).parameters
    assert [p for p in parameters if p not in ("self", *named)] == []


def rendered():
    """Yield the objects that the directives of the pages show."""
    for path, options in DIRECTIVE.findall(PAGES + "\n"):
        front_end = re.match(r"jaxlinker\.(pytensor|torch)\b", path)
        if front_end and front_end[0] not in PACKAGES:
            continue
        yield (value := pkgutil.resolve_name(path))
        if inspect.ismodule(value):
            names = re.findall(r"\w+", options) if "members:" in options else value.__all__
            yield from (getattr(value, name, None) for name in names)


def has_definition(value):
    """Whether mkdocstrings, which only reads the source, can find an object's docstring."""
    if inspect.isfunction(value):
        return "<locals>" not in inspect.unwrap(value).__code__.co_qualname
    return inspect.isclass(value)


@pytest.mark.parametrize("package", PACKAGES)
def test_all_that_is_public_is_on_a_page(package):
    """What is made at import, as `jl.exp` is, may be named in backticks and have no directive."""
    shown = list(rendered())

    def is_on_a_page(name, value):
        short = name.rpartition(".")[2]
        if any(value is other for other in shown):
            return True
        return not has_definition(value) and re.search(rf"`[\w.]*\b{short}\b", PAGES)

    assert [name for name, x in named_in(package).items() if not is_on_a_page(name, x)] == []
