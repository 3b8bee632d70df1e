"""Detecting ``f.state[name] = value`` in the caller's bytecode, since it would edit a mere copy.

A read-only subclass of `dict` would not do. To JAX that is another kind of pytree, which could
not be mapped together with a plain dict, or carried through a loop that returns one.
"""

import dis
from functools import lru_cache
from types import CodeType

_EDITING_METHODS = ("update", "clear", "setdefault", "__setitem__")


@lru_cache(maxsize=256)
def edits_at_once(code: CodeType, offset: int) -> bool:
    """Whether code edits the dict that its instruction at `offset` gives, without naming it."""
    above = 0  # The number of values on top of it on the stack.
    for step in dis.get_instructions(code):
        if step.offset <= offset or step.opname == "EXTENDED_ARG":
            continue
        if above == 0 and step.opname in ("LOAD_METHOD", "LOAD_ATTR"):
            return step.argval in _EDITING_METHODS
        is_augmented = (step.opname, step.arg) == ("COPY", 2)  # As in ``f.state[name] += 1``.
        if above == 1 and (step.opname in ("STORE_SUBSCR", "DELETE_SUBSCR") or is_augmented):
            return True
        above += dis.stack_effect(step.opcode, step.arg, jump=False)
        if above <= 0:
            break
    return False
