"""What the tests of padding share."""

from contextlib import contextmanager
from unittest import mock

import jax.numpy as jnp
import numpy as np

from jaxlinker.linker import upstream
from jaxlinker.linker.pad import evaluate, history
from jaxlinker.linker.pad.context import varies


def _poisoned(padder, x, shape, in_padded_shape=evaluate.in_padded_shape):
    """Fill a value's padding with NaN or a huge number of either sign, as its length decides."""
    x = in_padded_shape(padder, x, shape)
    lengths = [padder.true(n) for n in shape if varies(n)]
    if not lengths:
        return x
    if x.dtype == bool:
        poisons = [True, False, True]
    elif jnp.issubdtype(x.dtype, jnp.integer):
        poisons = [jnp.iinfo(x.dtype).max, jnp.iinfo(x.dtype).min, 1]
    else:
        poisons = [np.nan, jnp.finfo(x.dtype).max, jnp.finfo(x.dtype).min]
    poison = jnp.asarray(np.array(poisons, x.dtype))[lengths[0] % 3]
    return jnp.where(padder.mask(shape, range(x.ndim)), x, poison)


@contextmanager
def poisoned():
    """Programs that are traced inside have poison in the padding of every value."""
    with mock.patch.object(evaluate, "in_padded_shape", _poisoned):
        yield


@contextmanager
def padding_early():
    """Spare compilations: the second shape is padded already, and XLA takes less care."""
    tuned = upstream.cpu_options

    def options(inline):
        return tuned(inline) | {"xla_backend_optimization_level": 0}

    with mock.patch.object(history, "EXACT_SHAPES", 1):
        with mock.patch.object(upstream, "cpu_options", options):
            yield
