"""A survey as text."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from jaxlinker.linker.explain.survey import ArgumentInfo, NodeInfo, StageInfo, Survey
from jaxlinker.linker.plan.describe import size_in_bytes


def plain(text: str, width: int = 60) -> str:
    """Return a name as one line of printable characters."""
    line = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    return line if len(line) <= width else line[: width - 3] + "..."


def counted(count: int, noun: str) -> str:
    """Return a count with its noun."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def commonest(nodes: Iterable[NodeInfo], limit: int) -> list[str]:
    """Return the most frequent Ops, with their counts."""
    counts = Counter(node.op.partition("{")[0] for node in nodes)
    return [f"{count:,} {plain(op, 30)}" for op, count in counts.most_common(limit)]


def nested(nodes: Sequence[NodeInfo], depth: int = 0) -> Iterator[tuple[NodeInfo, int]]:
    """Yield nodes and their depths, each before those of its inner graphs."""
    for node in nodes:
        yield node, depth
        yield from nested(node.inner, depth + 1)


def _cited(node: NodeInfo) -> str:
    number = f"#{node.number} " if node.number >= 0 else ""
    return f"{number}{plain(node.name)}" + (f" ({plain(node.source)})" if node.source else "")


def _section(heading: str, lines: list[str], limit: int | None) -> list[str]:
    if limit is not None and len(lines) > limit:
        lines = [*lines[:limit], f"... and {len(lines) - limit:,} more"]
    return ["", heading, *(f"  {line}" for line in lines)] if lines else []


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _argument_row(argument: ArgumentInfo) -> list[str]:
    notes = ["state"] if argument.is_state else []
    if argument.needed_by is not None:
        notes.append(f"compile-time value {argument.value}, for {_cited(argument.needed_by)}")
    return [plain(argument.name), argument.layout, "; ".join(notes)]


def _node_row(node: NodeInfo, depth: int) -> list[str]:
    return [
        "" if depth else f"#{node.number}",
        "  " * depth + plain(node.name, 44),
        f"{plain(', '.join(node.inputs), 44)} -> {plain(', '.join(node.outputs), 44)}".strip(),
        plain(node.source),
        "" if node.runs == "compiled" else node.runs,
    ]


def _stage(number: int, info: StageInfo, limit: int | None) -> list[str]:
    lines = [f"cut because {_cited(node)} {plain(why, 120)}" for node, why in info.cuts.items()]
    nodes = list(nested(info.nodes))
    if limit is not None and len(nodes) > limit:
        lines.append(f"mostly {', '.join(commonest((node for node, _ in nodes), 5))}")
    lines += _table([_node_row(*entry) for entry in nodes[:limit]])
    if limit is not None and len(nodes) > limit:
        lines.append(f"... and {len(nodes) - limit:,} more: text(limit=None) lists them all")
    heading = f"Stage {number}: {'compiled' if info.is_compiled else 'runs as it is'}"
    return _section(heading, lines or ["measures a size, or passes values on"], None)


def _estimate(number: int, info: StageInfo) -> str:
    memory = ", ".join(f"{what} {size_in_bytes(size)}" for what, size in info.memory.items())
    moved = size_in_bytes(info.bytes_accessed or 0)
    return f"stage {number}: {info.flops:,.0f} flops, {moved} read and written; {memory}"


def as_text(survey: Survey, limit: int | None) -> str:
    """Return a survey with at most `limit` lines in each list."""
    stages = list(enumerate(survey.stages, 1))
    nodes = [node for info in survey.stages for node, _ in nested(info.nodes)]
    checks = [f"{_cited(node)}: {plain(check, 120)}" for node in nodes for check in node.checks]
    fallbacks = [_cited(node) for node in nodes if node.runs == "as Python code"]
    # What forces a recompile must not be the part that a long list loses.
    arguments = sorted(survey.arguments, key=lambda a: a.is_state and a.needed_by is None)
    fixed = sum(argument.needed_by is not None for argument in arguments)
    lines = [
        f"{counted(len(nodes), 'node')} in {counted(len(stages), 'stage')}, "
        f"{counted(fixed, 'compile-time value')}, {counted(len(checks), 'run-time check')}, "
        f"{counted(len(fallbacks), 'Python fallback')}"
    ]
    if survey.failure is not None:
        failure = f"{type(survey.failure).__name__}: {survey.failure}"
        lines += _section("This call raises", failure.splitlines(), limit)
    lines += _section("Arguments", _table(list(map(_argument_row, arguments))), limit)
    for number, info in stages:
        lines += _stage(number, info, limit)
    lines += _section("Run-time checks", checks, limit)
    lines += _section("Python fallbacks", fallbacks, limit)
    recompiles = [plain(reason, 400) for reason in survey.recompiles]
    heading = f"Compiled {counted(survey.compilations, 'time')} so far, lately because"
    lines += _section(heading, recompiles, limit)
    sizes = [f"{counted(survey.padded, 'padded program')}, each for a range of sizes"]
    sizes = sizes if survey.padded else []
    if survey.unpadded is not None:
        sizes.append(f"each new size compiles again, because {plain(survey.unpadded, 400)}")
    lines += _section("Changing sizes", sizes, limit)
    estimates = [_estimate(number, info) for number, info in stages if info.flops is not None]
    lines += _section("XLA's estimates (a loop's body counts once)", estimates, limit)
    return "\n".join(lines)
