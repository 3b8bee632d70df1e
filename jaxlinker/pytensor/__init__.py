"""PyTensor and PyMC on jaxlinker. Importing this registers the mode "JAXLINKER"."""

from jaxlinker.pymc import upstream as _pymc_patches  # noqa: F401
from jaxlinker.pymc.many import sample_many
from jaxlinker.pytensor import dispatch, optimize, scan_body, tunings  # noqa: F401  (they register)
from jaxlinker.pytensor.function import link
from jaxlinker.pytensor.inspection import explain
from jaxlinker.pytensor.lookup import supports
from jaxlinker.pytensor.mode import get_mode, install

__all__ = ["explain", "get_mode", "install", "link", "sample_many", "supports"]
