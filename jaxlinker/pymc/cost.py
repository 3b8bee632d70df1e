"""A guess at the time of a traced function, by which its device and its threads are chosen.

It counts operations and times nothing, so that a seed fixes the choice. The rates are round figures
for one recent x86 core in 64 bits. Those for a GPU are assumed, and not measured.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

# Seconds on one core, for each element of an operation's largest array.
_PLAIN, _FUNCTION, _INDEXED, _READ = 1.5e-10, 1.5e-9, 1e-9, 3e-10
_MULTIPLY_ADD = 6e-11
_RATES = {
    **dict.fromkeys("reshape broadcast_in_dim squeeze stop_gradient jaxlinker_spread".split(), 0.0),
    **dict.fromkeys("exp expm1 log log1p logistic tanh pow erf erfc sin cos".split(), _FUNCTION),
    **dict.fromkeys("lgamma digamma erf_inv sort".split(), 4 * _FUNCTION),
    **dict.fromkeys("gather scatter scatter-add cumsum jaxlinker_select".split(), _INDEXED),
}
_FACTORISATIONS = frozenset("cholesky triangular_solve lu qr eigh svd geqrf ffi_call".split())
_WHILE_STEPS = 10

_LARGE_SECONDS, _LONG_KERNEL_SECONDS = 1e-3, 1e-4
_CACHED_ELEMENTS = 1 << 21  # 16 MiB: a larger matrix comes from memory in each product.
# On a GPU: a call from Python and back, one kernel, and the lead over one core that a modest card
# has in 64 bits. XLA fuses several operations into a kernel, and a branch or a loop's step costs
# as much as a few.
_GPU_CALL_SECONDS, _GPU_KERNEL_SECONDS, _GPU_LEAD = 2e-4, 4e-6, 50
_OPERATIONS_IN_A_KERNEL, _KERNELS_OF_CONTROL = 10, 3


class Cost(NamedTuple):
    """The cost of one evaluation.

    Attributes:
        cpu_seconds: On one core.
        reading_seconds: The part of that in which products with a vector read large matrices.
        kernels: How many a GPU would run one after another. It is infinite with a Python callback.
    """

    cpu_seconds: float = 0.0
    reading_seconds: float = 0.0
    kernels: float = 0.0

    @classmethod
    def of(cls, jaxpr: Jaxpr) -> Cost:
        return _total([_of_equation(equation) for equation in jaxpr.eqns])

    @property
    def is_large(self) -> bool:
        """Whether waking other threads for it costs little in comparison."""
        return self.cpu_seconds >= _LARGE_SECONDS

    @property
    def suits_threads(self) -> bool:
        """Whether its kernels are long enough to be divided among threads."""
        return self.cpu_seconds >= self.kernels * _LONG_KERNEL_SECONDS

    @property
    def is_mostly_reading(self) -> bool:
        return self.reading_seconds > self.cpu_seconds / 2 and math.isfinite(self.kernels)

    def gpu_seconds(self, evaluations: int) -> float:
        """Return the time of one call on a GPU that makes so many at once."""
        work = evaluations * self.cpu_seconds / _GPU_LEAD
        return _GPU_CALL_SECONDS + self.kernels * _GPU_KERNEL_SECONDS + work


def _total(costs: list[Cost], times: float = 1) -> Cost:
    return Cost(*(times * sum(parts) for parts in zip(*costs)))


def _of_equation(equation: JaxprEqn) -> Cost:
    name = equation.primitive.name
    shapes = [getattr(v.aval, "shape", ()) for v in (*equation.invars, *equation.outvars)]
    inner = [Cost.of(jaxpr) for jaxpr in jaxprs_in_params(equation.params)]
    if "callback" in name or name == "debug_print":
        return Cost(kernels=math.inf)
    if name == "cond":  # Our own branches guard rare cases.
        taken = min(inner, key=lambda cost: (math.isfinite(cost.kernels), cost.cpu_seconds))
        return _total([taken, Cost(kernels=_KERNELS_OF_CONTROL)])
    if name in ("scan", "while"):
        steps = max(equation.params.get("length", _WHILE_STEPS), 1)
        return _total([*inner, Cost(kernels=_KERNELS_OF_CONTROL)], steps)
    if inner and not name.startswith(("scatter", "reduce")):
        return _total(inner)

    largest = max(shapes, key=math.prod, default=())
    size = math.prod(largest)
    if name == "dot_general":
        (contracted, _), _ = equation.params["dimension_numbers"]
        products = math.prod(shapes[-1]) * math.prod(shapes[0][i] for i in contracted)
        reading = size * _READ if products == size >= _CACHED_ELEMENTS else 0.0
        return Cost(max(products * _MULTIPLY_ADD, size * _READ), reading, 1)
    if name in _FACTORISATIONS and len(largest) >= 2:
        side = min(largest[-2:])
        return Cost(size * side * _MULTIPLY_ADD / 2, 0, 1 + side / 8)
    return Cost(size * _RATES.get(name, _PLAIN), 0, 1 / _OPERATIONS_IN_A_KERNEL)
