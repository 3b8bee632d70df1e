"""PyTensor and PyMC on jaxlinker. Importing this registers the mode "JAXLINKER"."""

from jaxlinker.pytensor import dispatch  # noqa: F401  (importing registers the lowerings)
from jaxlinker.pytensor.function import link
from jaxlinker.pytensor.lookup import supports
from jaxlinker.pytensor.mode import install

__all__ = ["install", "link", "supports"]
