"""The backend of ``torch.compile(module, backend="jaxlinker")``.

AOTAutograd splits each graph into a forward and a backward one and handles mutation and
aliasing itself, so both are plain functions of tensors here.
"""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from functools import partial
from typing import Any

import torch
from functorch.compile import default_partition, make_boxed_func
from torch.fx import GraphModule
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import CheckpointPolicy

from jaxlinker.torch.capture import marks
from jaxlinker.torch.capture.decompose import decompositions
from jaxlinker.torch.capture.dropouts import replace_inactive_dropouts
from jaxlinker.torch.capture.graphs import Edits, call_with
from jaxlinker.torch.capture.margins import replace_margin_losses
from jaxlinker.torch.capture.modes import Func
from jaxlinker.torch.capture.unused import keep_unused_checks
from jaxlinker.torch.run.passes import USER_OUTPUTS, Pass
from jaxlinker.torch.run.stateful import Settings
from jaxlinker.torch.translate.registry import TRANSLATIONS
from jaxlinker.torch.translate.tuning import save_channels_last
from jaxlinker.torch.upstream import aot_autograd, fake_mode_of, has_tag, unset_fake_temporarily

_OPTIONS = [field.name for field in fields(Settings)]
_RECOMPUTED = CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE


def backend(
    module: GraphModule,
    examples: Sequence[object],
    *,
    mode: str | None = None,
    options: Mapping[str, bool] | None = None,
) -> Func:
    """Compile one graph that Dynamo has captured. A `mode` is Inductor's, and changes nothing."""
    if unknown := (options or {}).keys() - _OPTIONS:
        raise TypeError(f"the backend has the options {_OPTIONS}, not {sorted(unknown)}")
    compiler = aot_autograd(
        fw_compiler=partial(_compile, options=Settings(**options or {})),
        partition_fn=_partition,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,  # Without it, an assignment to `.data` is refused.
    )
    # Fused attention kernels hand private buffers to their backward passes.
    with sdpa_kernel(SDPBackend.MATH), Edits(module) as edits:
        keep_unused_checks(edits)
        replace_margin_losses(edits)
        replace_inactive_dropouts(edits, _identity)
        edits.recompile()
        return compiler(module, examples)


def _identity(x: torch.Tensor) -> torch.Tensor:
    return x


def _compile(module: GraphModule, examples: Sequence[object], options: Settings) -> Func:
    with unset_fake_temporarily():  # The graph's constants are real.
        return make_boxed_func(Pass(module, options))


def _drop_detaches(graph: torch.fx.Graph) -> None:
    """Autograd saves a result as a detached alias, which would be stored a second time."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        is_new = not getattr(node.args[0].target, "is_view", True)
        if is_new and graph.output_node() not in node.users:
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)


def _partition(
    joint: GraphModule, inputs: object, **options: Any
) -> tuple[GraphModule, GraphModule]:
    """Split a joint graph in two. For a checkpointed random draw, save the key, not the draw."""
    graph = joint.graph
    _drop_detaches(graph)
    for node in list(graph.nodes):
        draws = has_tag(node.target, torch.Tag.nondeterministic_seeded)
        if not (draws and node.meta.get("recompute") in _RECOMPUTED):
            continue
        if node.target not in TRANSLATIONS:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
            continue
        with graph.inserting_before(node), fake_mode_of([node.meta["val"]]):
            key = graph.call_function(torch.ops.aten.randint.default, (2**32, [2]))
            example = call_with(key.target, key, {})
        key.meta.update(node.meta, val=example, recompute=CheckpointPolicy.MUST_SAVE)
        node.target, node.args = marks.keyed, (key, node.target, *node.args)
    forward, backward = default_partition(joint, inputs, **options)
    save_channels_last(forward.graph, backward.graph, options["num_fwd_outputs"])
    forward.graph.output_node().meta[USER_OUTPUTS] = options["num_fwd_outputs"]
    backward.graph.output_node().meta[USER_OUTPUTS] = 0
    return forward, backward
