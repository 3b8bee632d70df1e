"""Explanation, which `Function.explain` returns."""

import importlib.util
import os
import shutil
from pathlib import Path

from jaxlinker.linker.explain.picture import as_digraph
from jaxlinker.linker.explain.survey import Survey
from jaxlinker.linker.explain.text import as_text


class Explanation:
    """A report of how one call is compiled, which `Function.explain` returns.

    It prints as text, and shows as a picture in a notebook.
    """

    def __init__(self, survey: Survey) -> None:
        self._survey = survey

    def text(self, limit: int | None = 60) -> str:
        """Return the report as [text](explain.md#the-text).

        Args:
            limit: The most lines in each of its lists, or `None` for all.

        Examples:
            >>> x = jl.scalar("x")
            >>> print(jl.function([x], jl.exp(x)).explain(1.0).text(limit=None))
            1 node in 1 stage, ...
        """
        return as_text(self._survey, limit)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as a [picture](explain.md#the-picture) of the graph.

        This needs the extra `explain` and, except for `.dot`, Graphviz's `dot` program.

        Args:
            path: The file to write. Its suffix gives the format: `.svg`, `.png`, `.pdf` or `.dot`.

        Examples:
            >>> x = jl.scalar("x")
            >>> jl.function([x], jl.exp(x)).explain(1.0).save("graph.dot")
        """
        target, drawing = Path(path), as_digraph(self._survey)
        kind = target.suffix.removeprefix(".").lower()
        if kind not in ("svg", "png", "pdf", "dot"):
            raise ValueError(f"expected a path that ends in .svg, .png, .pdf or .dot, got {path}")
        if kind == "png":
            drawing.attr(dpi="144")
        target.write_bytes(drawing.source.encode() if kind == "dot" else drawing.pipe(kind))

    def __repr__(self) -> str:
        return self.text()

    def _repr_svg_(self) -> str | None:
        if importlib.util.find_spec("graphviz") is None or shutil.which("dot") is None:
            return None  # The notebook shows the text.
        return as_digraph(self._survey).pipe("svg", encoding="utf-8")
