"""JAX's loops and ``cond``, in forms that also work inside ``jax.shard_map``.

There, an array's type names the mesh axes along which it varies. A carry must start with the type
that it ends with, and branches must agree, so these find the types by a trace and cast to them.
Outside of ``shard_map`` they are the functions of ``jax.lax``.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

T = TypeVar("T")
Axes = frozenset[Hashable]


def _is_mapped() -> bool:
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def axes_of(tree: object) -> Axes:
    """Return the mesh axes along which any array of a pytree varies."""
    arrays = [x for x in jax.tree.leaves(tree) if isinstance(x, jax.core.Tracer)]
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in arrays))


def _cast(x: T, axes: Axes) -> T:
    missing = tuple(sorted(axes - axes_of(x), key=str))
    return lax.pcast(x, missing, to="varying") if missing else x


def alike(tree: T) -> T:
    """Let the traced floats of a pytree vary along all axes on which any of its arrays does.

    JAX's own primitives do this to their operands. The gradient of the cast is a sum over devices,
    which must not land inside a loop, in a branch that only some take, or in a custom rule.
    """
    if not _is_mapped():
        return tree
    axes = axes_of(tree)

    def cast(x: object) -> object:
        is_float = isinstance(x, jax.core.Tracer) and jnp.issubdtype(x.dtype, jnp.inexact)
        return _cast(x, axes) if is_float else x

    return jax.tree.map(cast, tree)


def results_of(operands: object, results: T) -> T:
    """Let the results of a call that JAX cannot see into vary as its operands do."""
    axes = axes_of(operands)
    return jax.tree.map(lambda y: _cast(y, axes), results) if axes else results


def _axes_noted(run: Callable[[Callable[[object], None]], object]) -> list[Axes]:
    """Trace ``run(note)``, and return the axes of each leaf of the pytree that it gives `note`."""
    found: list[Axes] = []

    def note(tree: object) -> None:
        found[:] = map(axes_of, jax.tree.leaves(tree))

    jax.make_jaxpr(partial(run, note))()
    return found


def _cast_each(tree: T, axes: list[Axes], common: Axes = frozenset()) -> T:
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [_cast(x, own | common) for x, own in zip(leaves, axes)])


def _each(tree: object) -> list[Axes]:
    return list(map(axes_of, jax.tree.leaves(tree)))


def _settled(advance: Callable[[T], T], init: T) -> T:
    """Cast a carry until `advance`, which casts it for one more step, changes no type."""
    while _each(after := advance(init)) != _each(init):
        init = after
    return init


def _kept(before: T, after: T) -> T:
    """Return the carry after a step, with the types that it had before."""
    return _cast_each(after, _each(before))


def scan(
    step: Callable[[T, Any], tuple[T, Any]],
    init: T,
    xs: object = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[T, Any]:
    if not _is_mapped():
        return lax.scan(step, init, xs, length, reverse)

    def advance(start: T) -> T:
        def run(note: Callable[[object], object]) -> object:
            return lax.scan(lambda carry, x: (carry, note(step(carry, x)[0])), start, xs, length)

        return _cast_each(start, _axes_noted(run))

    def typed_step(carry: T, x: object) -> tuple[T, object]:
        after, y = step(carry, x)
        return _kept(carry, after), y

    return lax.scan(typed_step, _settled(advance, init), xs, length, reverse)


def typed_loop(
    condition: Callable[[T], ArrayLike], body: Callable[[T], T], init: T
) -> tuple[Callable[[T], T], T]:
    """Return the body and the first carry of a while loop, with types that agree."""
    if not _is_mapped():
        return body, init

    def advance(start: T) -> T:
        deciding, *axes = _axes_noted(lambda note: note((condition(start), body(start))))
        return _cast_each(start, axes, deciding)

    start = _settled(advance, jax.tree.map(jnp.asarray, init))
    return lambda carry: _kept(carry, body(carry)), start


def while_loop(condition: Callable[[T], ArrayLike], body: Callable[[T], T], init: T) -> T:
    return lax.while_loop(condition, *typed_loop(condition, body, init))


def fori_loop(lower: ArrayLike, upper: ArrayLike, body: Callable[[Any, T], T], init: T) -> T:
    if not _is_mapped():
        return lax.fori_loop(lower, upper, body, init)
    index = _cast(jnp.asarray(lower), axes_of(upper))
    init = typed_loop(lambda _: index < upper, partial(body, index), init)[1]
    return lax.fori_loop(lower, upper, lambda i, carry: _kept(carry, body(i, carry)), init)


def cond(
    predicate: ArrayLike, if_true: Callable[..., T], if_false: Callable[..., T], *operands: object
) -> T:
    if not _is_mapped():
        return lax.cond(predicate, if_true, if_false, *operands)

    def axes_after(branch: Callable[..., T]) -> list[Axes]:
        return _axes_noted(lambda note: note(branch(*operands)))

    axes = [a | b for a, b in zip(axes_after(if_true), axes_after(if_false))]

    def typed(branch: Callable[..., T], *given: object) -> T:
        return _cast_each(branch(*given), axes, axes_of(predicate))

    return lax.cond(predicate, partial(typed, if_true), partial(typed, if_false), *operands)
