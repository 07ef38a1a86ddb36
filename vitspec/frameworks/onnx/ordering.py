"""Put a graph's nodes in an order in which they can run, and leave out those that no output needs."""

import heapq
from collections.abc import Iterator
from graphlib import TopologicalSorter

from onnx import AttributeProto, GraphProto, NodeProto


def needed_nodes(graph: GraphProto) -> list[tuple[int, NodeProto]]:
    """Each node after those whose results it reads, with its number in the file, counted from 1.

    The standard asks for sorted nodes, but onnxruntime does not, and its own tools write unsorted ones. A file that is
    sorted keeps its order. Raises graphlib.CycleError if there is no such order.
    """
    nodes = dict(enumerate(graph.node, 1))
    makers = {name: number for number, node in nodes.items() for name in node.output if name}
    earlier: dict[int, list[int]] = {}
    pending = [makers[value.name] for value in graph.output if value.name in makers]
    while pending:
        number = pending.pop()
        if number not in earlier:
            earlier[number] = [makers[name] for name in values_read(nodes[number]) if name in makers]
            pending += earlier[number]

    sorter = TopologicalSorter(earlier)
    sorter.prepare()
    ready: list[int] = []
    ordered = []
    while sorter.is_active():
        for number in sorter.get_ready():
            heapq.heappush(ready, number)
        number = heapq.heappop(ready)
        ordered.append((number, nodes[number]))
        sorter.done(number)
    return ordered


def values_read(node: NodeProto) -> Iterator[str]:
    """The names of a node's inputs, and of the values around it that its subgraphs read."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH:
            yield from values_from_outside(attribute.g)


def values_from_outside(graph: GraphProto) -> list[str]:
    """The names that a graph reads, and that none of its inputs, initialisers or nodes gives."""
    own = {value.name for value in (*graph.input, *graph.initializer)}
    own.update(sparse.values.name for sparse in graph.sparse_initializer)
    read = [value.name for value in graph.output]
    for node in graph.node:
        own.update(node.output)
        read += values_read(node)
    return [name for name in read if name not in own]
