"""What all random variables share: the generator's key, the size and the parameter checks."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from pytensor.graph import Apply
from pytensor.tensor.random.op import DefaultGeneratorMakerOp, RandomVariable
from pytensor.tensor.type_other import NoneTypeT

from jaxlinker.lowering.registry import Lowering, from_position, jax_funcify
from jaxlinker.lowering.scope import require
from jaxlinker.lowering.values import Array, Known, Operand, as_new_shape, canonical, namespace
from jaxlinker.numerics.cpu.fusion import pinned
from jaxlinker.numerics.random.bits import Shape, advance, seeded
from jaxlinker.numerics.random.interface import Sampler, batch_shape

# A node's inputs are the generator, the size and then the parameters.
_SIZE, _FIRST_PARAMETER = 1, 2


class Constraint(NamedTuple):
    """What a parameter must satisfy, and what NumPy or SciPy raises if it does not."""

    holds: Callable[[Array], Operand]
    wording: str
    error: type[Exception] = ValueError


Constraints = Constraint | Sequence[Constraint]
Checks = Mapping[str, Constraints]  # For every parameter by name, in the order of the inputs.


def is_whole(x: Array) -> Operand:
    return x.dtype.kind != "f" or namespace(x).isfinite(x) & (namespace(x).floor(x) == x)


# In each pair the first is NumPy's test, which lets NaN through, and the second is SciPy's.
NOT_NEGATIVE = Constraint(lambda x: ~(x < 0), "not be negative")
AT_LEAST_ZERO = Constraint(lambda x: x >= 0, "be at least 0")
POSITIVE = Constraint(lambda x: ~(x <= 0), "be positive")
ABOVE_ZERO = Constraint(lambda x: x > 0, "be above 0")

PROBABILITY = Constraint(lambda x: (x >= 0) & (x <= 1), "lie between 0 and 1")
FINITE = Constraint(lambda x: namespace(x).isfinite(x), "be finite")
WHOLE = Constraint(is_whole, "be a whole number")
# NumPy refuses a count by its dtype. Whole floats pass here, as they do in the Numba mode.
COUNT = [WHOLE._replace(error=TypeError), AT_LEAST_ZERO]
ANY: list[Constraint] = []


def lower_draw(
    op: RandomVariable, node: Apply, sample: Sampler, checks: Checks, static: Collection[int] = ()
) -> Lowering:
    """Return a random variable's lowering. The `static` parameters decide the draw's shape."""

    def draw(key: jax.Array, size: Known | None, *params: Array) -> tuple[jax.Array, jax.Array]:
        shape = shape_of_batch(op, size, params)
        for (name, given), value in zip(checks.items(), params, strict=True):
            for constraint in [given] if isinstance(given, Constraint) else given:
                message = f"{name} of a {op.name} draw must {constraint.wording}"
                require(constraint.holds(value), constraint.error, message)
        dtype = canonical(node.outputs[1].type.dtype)
        drawn = sample(key, *params, shape=shape, dtype=dtype)
        # XLA would repeat a sampler's polynomials in every kernel that reads the draw.
        return advance(key), pinned(drawn) if drawn.dtype.kind == "f" else drawn

    positions = [_SIZE, *(_FIRST_PARAMETER + i for i in static)]
    return Lowering(draw, static=positions, peek=from_position(_FIRST_PARAMETER), grows=True)


def shape_of_batch(op: RandomVariable, size: Known | None, params: Sequence[Array]) -> Shape:
    """Return `size` if there is one, and else the broadcast batch shape of the parameters."""
    shapes = [p.shape[: len(p.shape) - core] for p, core in zip(params, op.ndims_params)]
    return batch_shape(shapes, None if size is None else as_new_shape([size]))


def register(cls: Any, sample: Sampler, /, **checks: Constraints) -> None:
    """Lower a class of random variable to `sample`, with the constraints on its parameters."""

    @jax_funcify.register(cls)
    def lower_random_variable(op: RandomVariable, node: Apply) -> Lowering:
        # The inherited `rng_fn` calls whichever method of the generator has the Op's name.
        renamed = cls.rng_fn is RandomVariable.rng_fn and op.name != cls.name
        return NotImplemented if renamed else lower_draw(op, node, sample, checks)


def lower_with_sample_fn(
    make_sample_fn: Callable[..., Sampler], op: RandomVariable, node: Apply
) -> Lowering:
    """Return the lowering for a function on PyTensor's ``jax_sample_fn`` registry."""
    sample_fn = make_sample_fn(op, node=node)

    def draw(key: jax.Array, size: Known | None, *params: jax.Array) -> tuple[jax.Array, jax.Array]:
        shape = shape_of_batch(op, size, params)
        return advance(key), sample_fn(key, shape, node.outputs[1].type.dtype, *params)

    return Lowering(draw, static=[_SIZE])


@jax_funcify.register(DefaultGeneratorMakerOp)
def lower_default_rng(op: DefaultGeneratorMakerOp, node: Apply) -> Lowering:
    # Without a seed each call needs the system's entropy, which only the host has.
    if isinstance(node.inputs[0].type, NoneTypeT):
        return NotImplemented

    def default_rng(seed: jax.Array) -> jax.Array:
        if seed.size > 1 and seed.dtype.kind not in "iu":
            raise TypeError(f"a seed must hold integers, got {seed.dtype}")
        require(seed >= 0, ValueError, "a seed must not be negative")
        return seeded(jnp.ravel(seed))

    return Lowering(default_rng)
