"""PyTensor and PyMC on jaxlinker. Importing this registers the mode "JAXLINKER"."""

from jaxlinker.pytensor import dispatch, optimize  # noqa: F401  (importing registers them)
from jaxlinker.pytensor.function import link
from jaxlinker.pytensor.inspection import explain
from jaxlinker.pytensor.lookup import supports
from jaxlinker.pytensor.mode import install

__all__ = ["explain", "install", "link", "supports"]
