"""What the lowerings of all random variables share: the key, the size and the parameter checks."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
from pytensor.graph import Apply
from pytensor.tensor.random.op import RandomVariable

from jaxlinker.lowering.registry import Lowering, from_position, jax_funcify
from jaxlinker.lowering.scope import require
from jaxlinker.lowering.values import as_new_shape, canonical, namespace
from jaxlinker.numerics.random.bits import Shape, advance
from jaxlinker.numerics.random.interface import Sampler, batch_shape

# A node's inputs are the generator, the size and then the parameters.
_SIZE, _FIRST_PARAMETER = 1, 2


class Rule(NamedTuple):
    """What a parameter must satisfy, and what NumPy or SciPy raises if it does not."""

    holds: Callable[[Any], Any]
    wording: str
    error: type[Exception] = ValueError


def is_whole(x: Any) -> Any:
    return x.dtype.kind != "f" or namespace(x).isfinite(x) & (namespace(x).floor(x) == x)


# Of each pair NumPy uses the first, which lets NaN through, and SciPy the second.
NOT_NEGATIVE = Rule(lambda x: ~(x < 0), "not be negative")
AT_LEAST_ZERO = Rule(lambda x: x >= 0, "be at least 0")
POSITIVE = Rule(lambda x: ~(x <= 0), "be positive")
ABOVE_ZERO = Rule(lambda x: x > 0, "be above 0")

PROBABILITY = Rule(lambda x: (x >= 0) & (x <= 1), "lie between 0 and 1")
WHOLE = Rule(is_whole, "be a whole number")
# NumPy refuses a count by its dtype. Whole floats pass here, as they do in the Numba mode.
COUNT = [WHOLE._replace(error=TypeError), AT_LEAST_ZERO]
ANY: list[Rule] = []


class Law:
    """A sampler, and the rules for each of its parameters in their order."""

    def __init__(self, sample: Sampler, /, **rules: Rule | Sequence[Rule]) -> None:
        self.sample = sample
        self.rules = {name: [r] if isinstance(r, Rule) else r for name, r in rules.items()}

    def check(self, distribution: str, params: Sequence[Any]) -> None:
        for (name, rules), value in zip(self.rules.items(), params, strict=True):
            for rule in rules:
                message = f"{name} of a {distribution} draw must {rule.wording}"
                require(rule.holds(value), rule.error, message)


def lower_law(op: Any, node: Apply, law: Law, static: Collection[int] = ()) -> Lowering:
    """Return the lowering that draws from `law`. `static` parameters decide the draw's shape."""

    def draw(key: jax.Array, size: Any, *params: Any) -> tuple[jax.Array, jax.Array]:
        shape = shape_of_batch(op, size, params)
        law.check(op.name, params)
        dtype = canonical(node.outputs[1].type.dtype)
        return advance(key), law.sample(key, *params, shape=shape, dtype=dtype)

    positions = [_SIZE, *(_FIRST_PARAMETER + i for i in static)]
    return Lowering(draw, static=positions, peek=from_position(_FIRST_PARAMETER), grows=True)


def shape_of_batch(op: Any, size: Any, params: Sequence[Any]) -> Shape:
    """Return `size` if there is one, and else the broadcast batch shape of the parameters."""
    shapes = [p.shape[: len(p.shape) - core] for p, core in zip(params, op.ndims_params)]
    return batch_shape(shapes, None if size is None else as_new_shape([size]))


def register(laws: dict[Any, Law]) -> None:
    """Register a lowering for each class of a table."""

    def factory_for(cls: Any, law: Law) -> Callable[..., Any]:
        def lower_random_variable(op: Any, node: Apply) -> Any:
            # The inherited `rng_fn` calls whichever method of the generator has the Op's name.
            renamed = cls.rng_fn is RandomVariable.rng_fn and op.name != cls.name
            return NotImplemented if renamed else lower_law(op, node, law)

        return lower_random_variable

    for cls, law in laws.items():
        jax_funcify.register(cls, factory_for(cls, law))


def lower_with_sample_fn(make_sample_fn: Callable[..., Any], op: Any, node: Apply) -> Any:
    """Return the lowering for a function on PyTensor's ``jax_sample_fn`` registry."""
    sample_fn = make_sample_fn(op, node=node)

    def draw(key: jax.Array, size: Any, *params: Any) -> tuple[jax.Array, Any]:
        shape = shape_of_batch(op, size, params)
        return advance(key), sample_fn(key, shape, node.outputs[1].type.dtype, *params)

    return Lowering(draw, static=[_SIZE])
