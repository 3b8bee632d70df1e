"""Counting the operations that XLA would be given."""

import re

import pytest

from jaxlinker.linker.compile import stage


class _Counted(BaseException):
    """Ends a call before XLA compiles."""


def _count(lowered, *_):
    raise _Counted(len(re.findall(r' = "?(stablehlo|chlo|func|call)', lowered.as_text())))


def assert_size_does_not_grow(call):
    """Compare the first programs that ``call(n)`` would compile for 200 rows and for 400."""
    sizes = []
    for n in (200, 400):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(_Counted) as caught:
            patch.setattr(stage, "compile_lowered", _count)
            call(n)
        sizes += caught.value.args
    # Another kernel may suit the longer data, but none may cost an operation for each row.
    assert 0 < sizes[1] < sizes[0] + 100
