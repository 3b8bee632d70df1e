"""docs/sample-options.md names every option of `pm.sample` that the code reads."""

import dataclasses
import inspect
import re
from pathlib import Path

from jaxlinker.pymc import calls
from jaxlinker.pymc.engines.nutpie import pilot
from jaxlinker.pymc.options import Options

PAGE = Path(__file__).parents[2] / "docs/sample-options.md"
# The fields of `Options` that a user spells otherwise, and those that no option sets.
SPELLINGS = {"gradient": "gradient_backend", "freeze": "freeze_model", "devices": "device"}
INTERNAL = {"padded_axes", "tuned"}
# The model, two names under which PyMC passes options on, and one of Bambi's.
NOT_OPTIONS = {"model", "sampler", "nuts_kwargs", "inference_method"}


def undocumented(names):
    assert names
    return set(names) - set(re.findall(r"`(\w+)[`=]", PAGE.read_text()))


def test_the_fields_of_options():
    fields = {field.name for field in dataclasses.fields(Options)} - INTERNAL
    assert not undocumented({SPELLINGS.get(name, name) for name in fields})


def test_the_keywords_of_compilation():
    parameters = inspect.signature(calls.posterior_of).parameters.values()
    assert not undocumented({p.name for p in parameters if p.kind is p.KEYWORD_ONLY})


def test_the_options_that_route_a_call():
    read = r'\b(?:options|nuts|compiling)(?:\.get\(|\.pop\(|\[)"(\w+)"'
    assert not undocumented(set(re.findall(read, inspect.getsource(calls))) - NOT_OPTIONS)


def test_the_options_that_keep_the_pilot():
    names = {re.sub(r"^progress_\w+", "progress_", name) for name in pilot._ANY_COORDINATES}
    assert not undocumented(names)
