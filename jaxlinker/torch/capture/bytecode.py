"""What Python bytecode tells about the names that a function uses."""

import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType


def nested(code: CodeType) -> Iterator[CodeType]:
    """Yield a code object, and those of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> tuple[str, ...]:
    """Return the names of the globals and attributes in code, and its strings that could be one."""
    words = (x for inner in nested(code) for x in (*inner.co_names, *inner.co_consts))
    return tuple(dict.fromkeys(x for x in words if isinstance(x, str) and x.isidentifier()))


@lru_cache(maxsize=4096)
def globals_in(code: CodeType) -> tuple[str, ...]:
    """Return only the names of globals, so that ``y.logits`` is not taken for a global."""
    names = names_in(code)
    if "globals" in names or "eval" in names:
        return names
    steps = (step for inner in nested(code) for step in dis.get_instructions(inner))
    found = (x.argval for x in steps if "GLOBAL" in x.opname or x.opname == "LOAD_NAME")
    return tuple(dict.fromkeys(found))


def calls_type(code: CodeType) -> bool:
    """Whether code uses the built-in `type`."""
    steps = dis.get_instructions(code) if "type" in code.co_names else ()
    return any(step.opname == "LOAD_GLOBAL" and step.argval == "type" for step in steps)


def write_only_uses(code: CodeType, name: str) -> Iterator[bool]:
    """For each use of a name, yield whether it is an assignment, ``+=``, `append` or `extend`."""
    if name not in (*code.co_names, *code.co_freevars, *code.co_consts):
        return
    steps = list(dis.get_instructions(code))
    for at, step in enumerate(steps):
        if step.argval == name and step.opname == "STORE_ATTR":
            yield True
        if step.argval == name and step.opname.startswith("LOAD") and "CLOSURE" not in step.opname:
            line = step.positions and step.positions.lineno
            rest = [x for x in steps[at + 1 :] if x.positions and x.positions.lineno == line]
            sums = [x for x in rest if x.argrepr == "+="]
            # Of the two sides of ``+=``, only the left one starts where the statement does.
            is_added_to = bool(sums) and _column(sums[0]) == _column(step)
            yield is_added_to or steps[at + 1].argval in ("append", "extend")


def _column(step: dis.Instruction) -> int | None:
    return step.positions.col_offset if step.positions else None
