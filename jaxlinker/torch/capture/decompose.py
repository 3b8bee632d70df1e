"""PyTorch's own decompositions, for the operators that have no translation."""

import warnings
from collections.abc import Mapping, Sequence
from operator import getitem

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from jaxlinker.torch import upstream
from jaxlinker.torch.capture import fused, graphs
from jaxlinker.torch.capture.dropouts import WAS_DROPOUT, replace_inactive_dropouts
from jaxlinker.torch.capture.graphs import Edits, call_with
from jaxlinker.torch.capture.margins import multilabel_margin_loss
from jaxlinker.torch.capture.modes import Func, is_differentiable
from jaxlinker.torch.capture.unused import keep_unused_checks
from jaxlinker.torch.capture.writes import mark_unrecorded_writes
from jaxlinker.torch.translate.registry import TRANSLATIONS
from jaxlinker.torch.upstream import FakeTensorMode, fake_mode_of, mutates, pytree

aten = torch.ops.aten
_DETACH = aten.detach.default


def decompositions() -> dict[upstream.OperatorBase, Func]:
    """Return the table that decomposes a program into core ATen and translated operators."""
    table = upstream.default_decompositions()
    table[aten.multilabel_margin_loss.default] = multilabel_margin_loss
    return {operator: rule for operator, rule in table.items() if operator not in TRANSLATIONS}


def _detach_no_grad_results(edits: Edits, module: GraphModule) -> None:
    """Detach the results of each no_grad region, since functionalization drops the region."""
    for node in filter(graphs.is_no_grad_region, module.graph.nodes):
        end = graphs.region_body(module, node)[0].graph.output_node()
        for result in end.all_input_nodes:
            if isinstance(result.meta.get("val"), torch.Tensor) and _is_new(result):
                detached = edits.insert(end, _DETACH, result, meta=result.meta)
                edits.changing(end).replace_input_with(result, detached)


def _is_new(node: Node) -> bool:
    """Whether a region made a tensor, and did not just change or pass on one from outside."""
    while (mutates(node.target) or WAS_DROPOUT in node.meta) and isinstance(node.args[0], Node):
        node = node.args[0]
    return node.op != "placeholder"


def _untie(edits: Edits, program: ExportedProgram, names: Mapping[str, str]) -> None:
    """Use a tied tensor by one name only: functionalization fails at a write to one with two."""
    first: dict[str, Node] = {}
    signature = program.graph_signature
    weights = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
    for node in (x for x in graphs.placeholders(program) if x.name in weights):
        name = weights[node.name]
        used = first.setdefault(names.get(name, name), node)
        if used is not node:
            edits.replace_uses(node, used)
            holder = program.state_dict if name in program.state_dict else program.constants
            edits.callback(holder.update, {name: holder[name]})
            blank = torch.empty_like(holder[name])
            is_parameter = node.name in signature.inputs_to_parameters
            holder[name] = torch.nn.Parameter(blank, False) if is_parameter else blank


def functional(program: ExportedProgram, names: Mapping[str, str]) -> ExportedProgram:
    """Return a program without mutation, in core ATen and translated operators.

    `names` maps the name of each parameter and buffer to the first that its tensor has.
    """
    upstream.drop_derived_ranges(program)
    with Edits(program.graph_module) as edits, warnings.catch_warnings():
        _untie(edits, program, names)
        keep_unused_checks(edits)
        replace_inactive_dropouts(edits, aten.alias.default)
        for module in edits.modules:
            mark_unrecorded_writes(edits, module)
        for module in edits.modules:
            _detach_no_grad_results(edits, module)
        edits.recompile()
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # Internal to PyTorch.
        return program.run_decompositions(decompositions())


def expand(node: Node) -> tuple[GraphModule, list[Node]] | None:
    """Return the decomposition of one call and the nodes that it reads, if there is one."""
    rule = fused.DECOMPOSITIONS.get(node.target) or upstream.decomposition_of(node.target)
    if rule is None:
        return None
    read = node.all_input_nodes
    examples = [source.meta["val"] for source in read]
    declined = False

    def call(*values: object) -> list[object]:
        nonlocal declined
        result = call_with(rule, node, dict(zip(read, values)))
        declined = result is NotImplemented
        return [] if declined else pytree.tree_leaves(result)

    module = _traced(call, examples, fake_mode_of([examples, node.meta.get("val")]))
    return None if declined else (module, read)


def trace(function: Func, examples: Sequence[torch.Tensor]) -> GraphModule:
    """Trace a function to a functional graph, on new fake tensors like the `examples`."""
    mode = fake_mode_of(examples)
    with mode:
        fresh = [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in examples]
    module = _traced(function, fresh, mode)
    constants = [getattr(module, node.target) for node in module.graph.find_nodes(op="get_attr")]
    if any(map(upstream.is_fake, constants)):
        raise RuntimeError("it reads a tensor that is not saved in its context")
    return module


def pullback(node: Node) -> GraphModule:
    """Return the backward pass that autograd makes for one call.

    It takes the call's result, a cotangent for each floating or complex tensor in that, and the
    call's input nodes. It returns the gradients of the floating or complex ones among those.
    """
    read = node.all_input_nodes
    results = list(filter(is_differentiable, pytree.tree_leaves(node.meta["val"])))
    arguments = [source.meta["val"] for source in read]
    examples = [*results, *arguments]
    if has_free_unbacked_symbols(results) and not has_free_unbacked_symbols(arguments):
        raise NotImplementedError("the shape of its result depends on data")

    def backward(*values: object) -> tuple[torch.Tensor, ...]:
        given = dict(zip(read, values[len(results) :]))
        with torch.enable_grad():
            outputs = filter(
                is_differentiable, pytree.tree_leaves(call_with(node.target, node, given))
            )
        pairs = [(y, cotangent) for y, cotangent in zip(outputs, values) if y.requires_grad]
        primals = list(filter(is_differentiable, given.values()))
        tracked, cotangents = zip(*pairs)
        return torch.autograd.grad(tracked, primals, cotangents, materialize_grads=True)

    def fresh(position: int, x: object) -> object:
        if not isinstance(x, torch.Tensor):
            return x
        return x.new_empty(x.shape, requires_grad=is_differentiable(x) and position >= len(results))

    with torch.inference_mode(False), fake_mode_of(examples) as mode:
        module = _traced(backward, [fresh(*pair) for pair in enumerate(examples)], mode)
    graph = module.graph
    forward = graph.find_nodes(op="call_function", target=node.target)[0]
    with graph.inserting_before():
        result = graph.placeholder("result")
    result.meta["val"] = forward.meta["val"]
    forward.replace_all_uses_with(result)
    graph.erase_node(forward)
    # Autograd saves a result detached, and attaches it again for a second derivative.
    for detached in graph.find_nodes(op="call_function", target=_DETACH):
        saved = detached.args[0]
        if (saved.args[0] if saved.target is getitem else saved) is result:
            detached.replace_all_uses_with(saved)
            graph.erase_node(detached)
    return module


def _traced(function: Func, examples: Sequence[object], mode: FakeTensorMode) -> GraphModule:
    with mode, torch.no_grad():
        module = make_fx(function)(*examples)
        if any(mutates(inner.target) for inner in module.graph.nodes):
            module = make_fx(torch.func.functionalize(module))(*examples)
    return module
