"""Write the table of supported Ops from the registry: ``python docs/supported_ops.py``."""

from collections import defaultdict
from pathlib import Path

import pymc
import pytensor
from pytensor.graph import Op

import jaxlinker.pytensor

PAGE = Path(__file__).with_name("supported-ops.md")
HEAD = """\
# Supported Ops

These PyTensor and PyMC Ops have a lowering, and so do their subclasses unless those bring Python
code of their own. Any other Op runs as Python code on the host, or is rewritten into these before
linking, as the Ops of `pytensor.xtensor` are. PyMC's symbolic distributions are subclasses of
`OpFromGraph`.

`jaxlinker.pytensor.supports(cls)` answers for one class. `python docs/supported_ops.py` writes this
page from the registry. For PyTorch, see [its coverage](pytorch-coverage.md).

| Module | Ops |
|---|---|
"""


def page() -> str:
    """Return the text of the page."""
    jaxlinker.pytensor.supports(Op)  # With PyMC imported, this registers its Ops.
    modules = defaultdict(list)
    for cls in jaxlinker.jax_funcify.registry:
        if cls.__module__.startswith((f"{pytensor.__name__}.", f"{pymc.__name__}.")):
            modules[".".join(cls.__module__.split(".")[:3])].append(cls.__name__)
    rows = (
        f"| `{module}` | {', '.join(f'`{name}`' for name in sorted(names))} |\n"
        for module, names in sorted(modules.items())
    )
    return HEAD + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(page())
