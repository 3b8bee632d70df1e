"""Runs the Python code of PyTensor Ops, to fold known values and where there is no lowering."""

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.executor import Function
from pytensor.compile.mode import Mode, get_mode
from pytensor.graph import Apply, Constant, FunctionGraph, Op, Variable, graph_replace
from pytensor.link.c.op import COp
from pytensor.tensor import TensorVariable
from pytensor.tensor.exceptions import ShapeError
from pytensor.tensor.shape import Shape, Shape_i

from jaxlinker.graph import toposort
from jaxlinker.lowering.fallback import PythonCode
from jaxlinker.lowering.registry import Link, Linked
from jaxlinker.lowering.values import Value, canonical, is_traced, to_host
from jaxlinker.pytensor.values import from_value, is_dense, is_object, to_value

_locks: WeakKeyDictionary[Op, AbstractContextManager[object]] = WeakKeyDictionary()


def _lock_of(op: Op) -> AbstractContextManager[object]:
    """Chains share an Op, but a PyTensor function in it, as in ``pm.ode``, is not thread-safe."""
    holds_function = any(isinstance(field, Function) for field in list(vars(op).values()))
    return _locks.setdefault(op, threading.RLock()) if holds_function else nullcontext()


def run_node(node: Apply, inputs: Sequence[Value], impl: str = "py") -> list[Value]:
    """Run a node as PyTensor's own modes do, on copies of the inputs."""
    storage = {v: [from_value(v.type, x)] for v, x in zip(node.inputs, inputs)}
    storage.update({v: [None] for v in node.outputs})
    computed = {v: [v in node.inputs] for v in storage}
    with np.errstate(all="ignore"), _lock_of(node.op):
        thunk = node.op.make_thunk(node, storage, computed, [], impl=impl)
        thunk()
    return [to_value(v.type, storage[v][0]) for v in node.outputs]


def _defines(op: Op, method: str) -> bool:
    owner = next(cls for cls in type(op).__mro__ if method in vars(cls))
    return owner not in (Op, COp) and not owner.__name__.startswith("_NoPython")


def has_python_code(op: Op) -> bool:
    return _defines(op, "perform") or _defines(op, "make_thunk")


def _may_misdeclare_shape(node: Apply) -> bool:
    """Whether a user's Op may have declared ``x.type()`` and meant only its dtype and rank."""
    if hasattr(node.op, "infer_shape") or type(node.op).__module__.startswith("pytensor."):
        return False
    types = [x.type for x in node.inputs if isinstance(x.type, pt.TensorType) and x.type.ndim]
    return any(y.type in types for y in node.outputs)


def python_code(node: Apply, link: Link) -> PythonCode | None:
    """Describe how to run a node on the host: by its Python code, or else by its C code."""
    if has_python_code(node.op):
        impl = "py"
    elif isinstance(node.op, COp) and pytensor.config.cxx:
        impl = "c"
    else:
        return None
    symbolic = SymbolicMethods(node, link)
    return PythonCode(
        lambda inputs: run_node(node, inputs, impl),
        symbolic.layouts if symbolic.shapes is not None else None,
        symbolic.pullback,
        _may_misdeclare_shape(node),
        [i for i, v in enumerate(node.inputs) if is_object(v.type) and i in symbolic.free],
    )


class SymbolicMethods:
    """Evaluates an Op's symbolic `infer_shape` and gradient, on a detached copy of its node."""

    def __init__(self, node: Apply, link: Link) -> None:
        inputs = [v if isinstance(v, Constant) else v.type() for v in node.inputs]
        self.node = Apply(node.op, inputs, [v.type() for v in node.outputs])
        self.free = [i for i, v in enumerate(inputs) if not isinstance(v, Constant)]
        self.link = link
        self._gradients: dict[tuple[tuple[int, ...], tuple[int, ...]], Linked] = {}

    @cached_property
    def shapes(self) -> list[list[TensorVariable]] | None:
        """The lengths of each output as symbolic scalars, if types or `infer_shape` tell them."""
        node = self.node
        if not all(is_dense(v.type) for v in node.outputs):
            return None
        shapes = [getattr(v.type, "shape", ()) for v in node.outputs]
        if any(None in shape for shape in shapes):
            if not hasattr(node.op, "infer_shape"):
                return None
            given = [
                tuple(pt.as_tensor(v).shape) if isinstance(v.type, pt.TensorType) else None
                for v in node.inputs
            ]
            try:
                shapes = node.op.infer_shape(node, given)
            except (ShapeError, NotImplementedError):
                return None
        if any(shape is None or any(n is None for n in shape) for shape in shapes):
            return None
        lengths = [[pt.as_tensor(n) for n in shape] for shape in shapes]
        circular = node in toposort([n for shape in lengths for n in shape])
        return None if circular else lengths

    @cached_property
    def _shape_function(self) -> tuple[Function, set[Variable]]:
        """A function that returns all those lengths, and the variables whose values it reads."""
        assert self.shapes is not None
        lengths = [n for shape in self.shapes for n in shape]
        readers = [n for n in toposort(lengths) if not isinstance(n.op, Shape | Shape_i)]
        function = pytensor.function(
            [self.node.inputs[i] for i in self.free],
            lengths,
            mode=Mode("py", None),  # type: ignore[arg-type]
            on_unused_input="ignore",
            trust_input=True,
        )
        return function, {*lengths, *(v for reader in readers for v in reader.inputs)}

    def layouts(self, inputs: list[Value]) -> list[jax.ShapeDtypeStruct] | None:
        """Return the outputs' shapes and dtypes, or None if they depend on a traced value."""
        assert self.shapes is not None
        function, read = self._shape_function
        arguments = []
        for variable, value in ((self.node.inputs[i], inputs[i]) for i in self.free):
            if not is_traced(value):
                arguments.append(from_value(variable.type, to_host(value)))
            elif variable in read or not isinstance(value, jax.Array):
                return None
            else:
                arguments.append(np.broadcast_to(np.zeros((), value.dtype), value.shape))
        lengths = map(int, function(*arguments))
        return [
            jax.ShapeDtypeStruct([next(lengths) for _ in shape], canonical(v.type.dtype))
            for v, shape in zip(self.node.outputs, self.shapes)
        ]

    def pullback(
        self,
        inputs: list[Value],
        outputs: list[Value],
        cotangents: list[Value],
        differentiated: list[bool],
    ) -> list[Value]:
        """Evaluate the Op's own gradient."""
        used = tuple(i for i, cotangent in enumerate(cotangents) if cotangent is not None)
        wrt = tuple(i for i, flag in enumerate(differentiated) if flag)
        if (used, wrt) not in self._gradients:
            self._gradients[used, wrt] = self._link_gradient(used, wrt)
        arguments = [*(inputs[i] for i in self.free), *outputs, *(cotangents[i] for i in used)]
        found = dict(zip(wrt, self._gradients[used, wrt](*arguments)))
        return [found.get(i) for i in range(len(inputs))]

    def _link_gradient(self, used: tuple[int, ...], wrt: tuple[int, ...]) -> Linked:
        node = self.node
        seeds = {node.outputs[i]: node.outputs[i].type() for i in used}
        gradients: Any = pytensor.grad(
            None, [node.inputs[i] for i in wrt], known_grads=seeds, disconnected_inputs="ignore"
        )
        results = {v: v.type() for v in node.outputs}
        graph = FunctionGraph(
            [*(node.inputs[i] for i in self.free), *results.values(), *seeds.values()],
            graph_replace(gradients, results, strict=False),
        )
        get_mode("JAXLINKER").optimizer.rewrite(graph)
        return self.link(graph.inputs, graph.outputs)
