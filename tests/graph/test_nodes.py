import pickle

import jaxlinker as jl
from jaxlinker.graph import Graph, leaves, toposort

x, y = jl.scalar("x"), jl.scalar("y")
total = x + y
result = jl.exp(total) * total


def test_each_node_comes_once_and_after_those_that_it_reads():
    assert [str(node.op) for node in toposort([result, total])] == ["add", "exp", "multiply"]


def test_inputs_cut_a_graph():
    assert [str(node.op) for node in toposort([result], [total])] == ["exp", "multiply"]
    assert [v.name for v in leaves([result], [x])] == ["y"]


def test_a_pickled_graph_keeps_what_is_shared():
    graph = pickle.loads(pickle.dumps(Graph([x, y], [result, total])))
    assert graph.outputs[0].owner.inputs[1] is graph.outputs[1]
    assert jl.function(graph.inputs, graph.outputs[1])(1.0, 2.0) == 3
