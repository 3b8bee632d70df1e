"""A patch whose name is gone fails loudly. What each patch is for is tested beside this file."""

import operator
import pkgutil

import pytest

from jaxlinker.pymc import upstream

PATCHES = [(module, patch) for module, patches in upstream.PATCHES.items() for patch in patches]
NAMES = [(module, patch.target) for module, patch in PATCHES if "__init__" not in patch.target]
NAMES += [(module, name) for module, names in upstream.REQUIRED.items() for name in names]


@pytest.mark.parametrize(("path", "patch"), PATCHES, ids=[patch.target for _, patch in PATCHES])
def test_each_patch_is_made_and_has_its_replacement(path, patch):
    patched = operator.attrgetter(patch.target)(pytest.importorskip(path))
    assert patched.__code__.co_filename == upstream.__file__
    assert callable(pkgutil.resolve_name(f"jaxlinker.pymc.{patch.replacement}"))


@pytest.mark.parametrize(("path", "target"), NAMES)
def test_a_renamed_function_is_an_error(monkeypatch, path, target):
    module = pytest.importorskip(path)
    parent, _, name = target.rpartition(".")
    owner = operator.attrgetter(parent)(module) if parent else module
    for holder in getattr(owner, "__mro__", [owner]):
        if name in vars(holder):
            monkeypatch.delattr(holder, name)
    only = [patch for patch in upstream.PATCHES[path] if patch.target == target]
    monkeypatch.setitem(upstream.PATCHES, path, only)  # No second patch of the others.
    with pytest.raises(AttributeError, match=name):
        upstream._patch_module(module)
