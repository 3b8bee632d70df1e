"""A survey as a Graphviz drawing, with a bounded number of boxes."""

from __future__ import annotations

import html
import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxlinker.linker.explain.survey import ArgumentInfo, NodeInfo, StageInfo, Survey
from jaxlinker.linker.explain.text import commonest, counted, nested, plain

if TYPE_CHECKING:
    import graphviz

_MAX_NODES = 30
_MAX_ARGUMENTS = 8
_RUNS = 10  # A larger graph gets about this many boxes of consecutive nodes, and of notable ones.
_FILL = {
    "argument": "#dbeafe",
    "at compile time": "#fef3c7",
    "as Python code": "#fecaca",
    "between stages": "#fed7aa",
}
_GREY, _GREEN, _AMBER, _RED = "#57606a", "#166534", "#92400e", "#991b1b"


def _label(heading: str, lines: Sequence[tuple[str, str]]) -> str:
    def escaped(text: str) -> str:
        # Graphviz expands backslashes even inside its HTML.
        return html.escape(plain(text, 46)).replace("\\", "\\\\")

    rows = [f"<B>{escaped(heading)}</B>"]
    rows += [
        f'<FONT POINT-SIZE="10" COLOR="{c}">{escaped(text)}</FONT>' for text, c in lines if text
    ]
    cells = "".join(f"<TR><TD>{row}</TD></TR>" for row in rows)
    return f'<<TABLE BORDER="0" CELLSPACING="0" CELLPADDING="1">{cells}</TABLE>>'


def _argument_box(group: list[ArgumentInfo]) -> dict[str, str]:
    first = group[0]
    if len(group) > 1:
        noun = "state array" if first.is_state else "argument"
        heading = counted(len(group), noun)
        lines = [(", ".join(a.name for a in group[:9]), _GREY)]
    else:
        heading = first.name
        lines = [(f"{first.layout}, state" if first.is_state else first.layout, _GREY)]
    if first.value is not None:
        lines.append((f"compile-time value {first.value}", _AMBER))
    fill = _FILL["argument" if first.value is None else "at compile time"]
    return {"label": _label(heading, lines), "fillcolor": fill}


def _node_box(group: list[NodeInfo], info: StageInfo) -> dict[str, str]:
    first, inside = group[0], [node for node, _ in nested(group)]
    checks = [check for node in inside for check in node.checks]
    box = {"peripheries": "2"} if any(node.is_result for node in group) else {}
    if len(group) > 1:
        heading = f"{counted(len(group), 'node')}, #{first.number} to #{group[-1].number}"
        sources = list(dict.fromkeys(node.source for node in group if node.source))
        lines = [(", ".join(commonest(group, 3)), _GREY), (", ".join(sources[:9]), _GREY)]
        box |= {"style": "filled", "shape": "box3d"}
    else:
        heading = first.name
        lines = [(", ".join(first.outputs), "black"), (first.source, _GREY)]
        lines.append((counted(len(inside) - 1, "inner node") if first.inner else "", _GREY))
        lines.append(("" if first.runs == "compiled" else first.runs, _AMBER))
        lines.append(("its shape depends on data" if first in info.cuts else "", _AMBER))
        box["fillcolor"] = _FILL.get(first.runs, "white")
    if hidden := sum(node.runs == "as Python code" for node in inside if [node] != group):
        lines.append((counted(hidden, "Python fallback"), _RED))
    if checks:
        one = f"checked: {checks[0].partition(':')[0]}"
        lines.append((one if len(checks) == 1 else counted(len(checks), "check"), _GREEN))
    return {"label": _label(heading, lines), **box}


def _argument_groups(arguments: list[ArgumentInfo]) -> list[list[ArgumentInfo]]:
    if len(arguments) <= _MAX_ARGUMENTS:
        return [[argument] for argument in arguments]
    ranked = sorted(arguments, key=lambda a: (a.value is None, a.is_state))
    alone = [a for a in ranked[: _MAX_ARGUMENTS - 2] if a.value is not None or not a.is_state]
    rest = [a for a in arguments if a not in alone]
    merged = ([a for a in rest if a.is_state == flag] for flag in (False, True))
    return [*([argument] for argument in alone), *filter(None, merged)]


def _node_groups(survey: Survey) -> dict[StageInfo, list[list[NodeInfo]]]:
    """Merge neighbours in the order of execution, which cannot make a cycle."""
    nodes = [node for info in survey.stages for node in info.nodes]
    if len(nodes) <= _MAX_NODES:
        return {info: [[node] for node in info.nodes] for info in survey.stages}
    notable = [
        *(node for node in nodes if node.runs == "as Python code"),
        *(node for info in survey.stages for node in info.cuts),
        *(a.needed_by for a in survey.arguments if a.needed_by is not None),
        *sorted((node for node in nodes if len(node.inner) > 10), key=lambda n: -len(n.inner)),
    ]
    alone = set(list(dict.fromkeys(notable))[:_RUNS])
    length = math.ceil(len(nodes) / _RUNS)

    def run(node: NodeInfo) -> NodeInfo | int:
        return node if node in alone else node.number // length

    return {
        info: [list(group) for _, group in itertools.groupby(info.nodes, run)]
        for info in survey.stages
    }


def _without_shortcuts(edges: dict[str, set[str]]) -> dict[str, set[str]]:
    """Drop each edge that a longer path implies. `edges` maps boxes, in order, to their sources."""
    above: dict[str, set[str]] = {}
    kept = {}
    for box, sources in edges.items():
        implied = set().union(*(above.get(source, ()) for source in sources))
        above[box], kept[box] = implied | sources, sources - implied
    return kept


def as_digraph(survey: Survey) -> graphviz.Digraph:
    try:
        import graphviz
    except ImportError as error:
        raise ImportError("a picture needs the graphviz package: pip install graphviz") from error
    font = {"fontname": "Helvetica", "fontsize": "12"}
    drawing = graphviz.Digraph(
        graph_attr={**font, "ranksep": "0.3", "nodesep": "0.3", "pad": "0.15", "newrank": "true"},
        node_attr={**font, "shape": "box", "style": "rounded,filled", "fillcolor": "white"},
        edge_attr={"color": _GREY, "arrowsize": "0.7"},
    )
    boxes: dict[NodeInfo | ArgumentInfo, str] = {}
    for i, arguments in enumerate(_argument_groups(survey.arguments)):
        drawing.node(f"a{i}", **_argument_box(arguments))
        boxes.update(dict.fromkeys(arguments, f"a{i}"))
    edges: dict[str, set[str]] = {}
    groups = _node_groups(survey)
    for number, info in enumerate(survey.stages, 1):
        with drawing.subgraph(name=f"cluster{number}") as cluster:
            cost = "" if info.flops is None else f"{info.flops:,.0f} flops\\l"
            cluster.attr(label=f"stage {number}\\l{cost}", labeljust="l", labelloc="b")
            cluster.attr(fontsize="10", fontcolor=_GREY)
            cluster.attr(style="rounded,filled", fillcolor="#f6f8fa", color="#d0d7de")
            for group in groups[info]:
                name = f"n{group[0].number}"
                cluster.node(name, **_node_box(group, info))
                boxes.update(dict.fromkeys(group, name))
                edges[name] = {boxes[source] for node in group for source in node.reads} - {name}
    if any(len(group) > 1 for found in groups.values() for group in found):
        edges = _without_shortcuts(edges)
    drawing.edges((source, box) for box, sources in edges.items() for source in sorted(sources))
    return drawing
