"""The PyTensor graphs that a sampler needs of a model, and their forms for given data."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar, cast

import jax
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.compile.mode import Mode
from pytensor.graph import FunctionGraph, Variable
from pytensor.graph.rewriting.basic import copy_stack_trace
from pytensor.graph.traversal import graph_inputs
from pytensor.scan.op import Scan
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.variable import TensorConstant, TensorVariable

from jaxlinker.graph import toposort
from jaxlinker.linker.cache import folder
from jaxlinker.linker.run.stateful import StatefulGraph
from jaxlinker.pymc.cache import FitCache
from jaxlinker.pymc.reference import Data, Point, Reference
from jaxlinker.pytensor.cache.fingerprint import fingerprint
from jaxlinker.pytensor.cache.flat import FlatGraph
from jaxlinker.pytensor.dialect import PYTENSOR, PyTensorGraph
from jaxlinker.pytensor.values import is_dense

Vector = TypeVar("Vector", np.ndarray, jax.Array)


@dataclass(frozen=True)
class PositionLayout:
    """Where each of a model's value variables lies in a sampler's one vector, its *position*."""

    names: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[str, ...]

    @classmethod
    def of(cls, variables: Sequence[Variable], point: Point) -> PositionLayout:
        names = tuple(str(v.name) for v in variables)
        shapes = tuple(np.shape(point[name]) for name in names)
        return cls(names, shapes, tuple(v.type.dtype for v in variables))

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def join(self, point: Point) -> np.ndarray:
        return np.concatenate([np.ravel(point[name]) for name in self.names], dtype="float64")

    def split(self, position: Vector) -> list[Vector]:
        """Return the value of each variable."""
        ends: list[int] = list(itertools.accumulate(map(math.prod, self.shapes)))
        parts = zip([0, *ends], ends, self.shapes, self.dtypes)
        return [position[a:b].reshape(shape).astype(dtype) for a, b, shape, dtype in parts]

    def point(self, position: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(self.names, self.split(position)))


@dataclass(frozen=True)
class Binding:
    """Which data a function takes as arguments. The others become constants.

    `arguments` has the shape of each, with None for a padded length. `tied` holds the integers that
    equal such a length, as PyMC's lengths of dims do, each with the array and its axis.
    """

    arguments: Mapping[SharedVariable, tuple[int | None, ...]]
    tied: Mapping[SharedVariable, tuple[SharedVariable, int]]

    @property
    def is_padded(self) -> bool:
        return any(None in shape for shape in self.arguments.values())


CONSTANTS = Binding({}, {})


def _parameter_checks(model: pm.Model) -> str:
    """Return the rewrite by which PyMC's samplers give an invalid parameter a density of zero."""
    checks = "check_parameter_to_ninf_switch" if model.check_bounds else "remove_check_parameter"
    return f"local_{checks}"


def value_of(variable: SharedVariable) -> np.ndarray:
    """Return a copy of some data, without the mask that `pm.set_data` puts on NaN."""
    value = variable.get_value()
    return value.data if np.ma.isMaskedArray(value) else value


class ModelGraph:
    """Outputs in terms of a model's value variables, and of shared `data` and `generators`."""

    def __init__(self, model: pm.Model, outputs: Sequence[Variable]) -> None:
        self.model = model
        self.variables: list[Variable] = list(model.value_vars)
        self.outputs = [pt.as_tensor(y, allow_xtensor_conversion=True) for y in outputs]
        shared = [v for v in graph_inputs(self.outputs) if isinstance(v, SharedVariable)]
        self.generators = [v for v in shared if isinstance(v.type, RandomType)]
        self.data = [v for v in shared if v not in self.generators]

    @classmethod
    def of_density(cls, model: pm.Model) -> ModelGraph:
        """Return the graph of a model's log density."""
        return cls(model, [cast(Variable, model.logp())])

    def reused(self, cache: FitCache, role: str) -> ModelGraph:
        """Return the previous fit's graph for `role` if it equals this one, and else this one.

        Each fit must build its own, since a user's `logp` may read the data as it does so.
        """
        last = cache.load((self.model, role))
        if last is not None and last._structure() == self._structure():
            return last
        cache.save((self.model, role), self)
        return self

    def _flat(self) -> FlatGraph:
        return FlatGraph.of([*self.variables, *self.data, *self.generators], self.outputs)

    def _structure(self) -> list[object]:
        flat = self._flat()
        uses = [flat.outputs, *(arguments for _, arguments, _ in flat.nodes)]
        return [
            [id(v) for v in (*self.variables, *self.data, *self.generators)],
            [op for op, _, _ in flat.nodes],
            [[v if isinstance(v, int) else v.signature() for v in row] for row in uses],
        ]

    def uncached(self) -> ModelGraph:
        """Return a copy with no cached digest, without variables added to the model since."""
        graph = ModelGraph(self.model, self.outputs)
        graph.variables = self.variables
        return graph

    def detached(self) -> ModelGraph:
        """Return the graph with copies of its constants, which hold the user's own arrays."""
        constants = (v for v in graph_inputs(self.outputs) if isinstance(v, TensorConstant))
        copies: dict[Variable, Variable] = {
            v: type(v)(v.type, deepcopy(v.data), v.name) for v in constants
        }
        for constant, copy in copies.items():
            copy.tag = constant.tag
        return ModelGraph(self.model, _rebuilt(self.outputs, copies))

    @cached_property
    def digest(self) -> str | None:
        """The graph's cache key, apart from its data. None if it holds code of the user's own."""
        with folder.harmless():
            return fingerprint(self._flat(), None)
        return None

    @cached_property
    def comparable(self) -> list[int]:
        """The positions of the outputs that are floats, and draw no random numbers."""
        floats = [i for i, y in enumerate(self.outputs) if y.type.dtype.startswith("float")]
        if not (generators := set(self.generators)):
            return floats
        return [i for i in floats if generators.isdisjoint(graph_inputs([self.outputs[i]]))]

    @cached_property
    def reference(self) -> Reference:
        """The `comparable` outputs in PyTensor's Python mode."""
        outputs = [self.outputs[i] for i in self.comparable]
        return Reference(self.variables, self.data, outputs, _parameter_checks(self.model))

    def require_no_runtime_broadcasting(self, point: Point, data: Data) -> None:
        """Raise as PyTensor does if data of one row meet longer ones. Constants would broadcast."""
        arrays = [v for v in self.data if is_dense(v.type)]
        axes = (pair for v in arrays for pair in zip(v.type.shape, data[v].shape))
        if (None, 1) in axes:
            try:
                self.reference.evaluate(point, data)
            except Exception as error:
                if str(error).startswith("Runtime broadcasting not allowed"):
                    raise

    def data_values(self, known: Data) -> Data:
        """Return the value of each of the graph's data: that in `known`, or else the model's."""
        return {v: known[v] if v in known else value_of(v) for v in self.data}

    def data_as_arguments(self, data: Data) -> Binding:
        """Make arguments of all dense data except integer scalars, which are likely lengths."""
        dense = [v for v in self.data if is_dense(v.type)]
        arrays = [v for v in dense if v.type.ndim or np.dtype(v.type.dtype).kind == "f"]
        return Binding({v: data[v].shape for v in arrays}, {})

    def mode_for_samplers(self, mode: Mode) -> Mode:
        """Return `mode` as PyMC's samplers use it."""
        # That rewrite would remove zero_grad and its kin, which JAX's gradient should obey.
        return mode.including(_parameter_checks(self.model)).excluding("local_view_op")

    @property
    def has_loop(self) -> bool:
        return any(isinstance(node.op, Scan) for node in toposort(self.outputs, []))

    def work(self, layout: PositionLayout, data: Data) -> int:
        """Estimate how many elements the graph reads and computes: infinity if it has a Scan."""
        inputs, outputs = self._bound(layout, data, self.data_as_arguments(data))
        nodes = toposort(outputs, inputs)
        variables = {v for node in nodes for v in (*node.inputs, *node.outputs)}
        shapes = (v.type.shape for v in variables if is_dense(v.type))
        return sum(math.prod(n or 1 for n in shape) for shape in shapes)

    def link(
        self,
        layout: PositionLayout,
        data: Data,
        mode: Mode,
        binding: Binding = CONSTANTS,
        with_gradient: bool = False,
    ) -> StatefulGraph:
        """Return a function of the variables, of the arguments of `binding`, and of random keys.

        With `with_gradient`, PyTensor's gradient for each variable follows the one output.
        """
        inputs, outputs = self._bound(layout, data, binding)
        if with_gradient:
            value = pm.pytensorf.rewrite_pregrad(outputs[0])
            slopes = cast("list[Variable]", pytensor.grad(value, inputs[: len(self.variables)]))
            outputs = [value, *(pt.as_tensor(g, allow_xtensor_conversion=True) for g in slopes)]
        fgraph = FunctionGraph(inputs, outputs, clone=True)
        self.mode_for_samplers(mode).optimizer.rewrite(fgraph)
        return StatefulGraph(PyTensorGraph(fgraph.inputs, fgraph.outputs), dialect=PYTENSOR)

    def _bound(
        self, layout: PositionLayout, data: Data, binding: Binding
    ) -> tuple[list[Variable], list[Variable]]:
        """Return new inputs that have static shapes, and the outputs in terms of those."""
        shapes = [*zip(self.variables, layout.shapes), *binding.arguments.items()]
        inputs = {v: _with_shape(v, shape) for v, shape in shapes}
        inputs |= {v: v.type(v.name) for v in self.generators}
        others: dict[Variable, Variable] = {
            v: v.type.constant_type(v.type, data[v], name=v.name)
            for v in self.data
            if v not in inputs
        }
        for length, (array, axis) in binding.tied.items():
            others[length] = (
                cast(TensorVariable, inputs[array]).shape[axis].astype(length.type.dtype)
            )
        return list(inputs.values()), _rebuilt(self.outputs, inputs | others)


def _with_shape(variable: Variable, shape: tuple[int | None, ...]) -> Variable:
    kind = variable.type.clone(shape=shape) if shape else variable.type
    return copy_stack_trace(variable, kind(variable.name))


def _rebuilt(outputs: Sequence[Variable], replaced: Mapping[Variable, Variable]) -> list[Variable]:
    """Build `outputs` again on other inputs, so that every type shows the lengths now known.

    ``clone_replace`` would do that too, but lose the names and lines that errors quote.
    """
    new = dict(replaced)
    for node in toposort(outputs, list(replaced)):
        inputs = [new.get(v, v) for v in node.inputs]
        try:
            made = node.clone_with_new_inputs(inputs, strict=False)
        except (TypeError, ValueError):  # The Op insists on its types, or the lengths do not fit.
            made = node.clone_with_new_inputs(inputs)
        for old, variable in zip(node.outputs, made.outputs):
            variable.name, variable.tag = old.name, old.tag
            new[old] = variable
    return [new.get(y, y) for y in outputs]
