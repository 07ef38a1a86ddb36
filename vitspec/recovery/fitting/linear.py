"""Read the products of one level as a single linear layer, however its rows and columns are divided among them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vitspec.recovery.fitting.slices import Slice, summed
from vitspec.recovery.provenance import element_numbers, expand, expand_matrix
from vitspec.recovery.reading import Reading, Unrecognised
from vitspec.recovery.sources import ABSENT, Source, stack_rows
from vitspec.recovery.views import TensorView, constants, labels_of, places
from vitspec.results import Location
from vitspec.tracing import products
from vitspec.tracing.graph import Kind, Node, Scope, Value, between
from vitspec.tracing.numbering import is_serial, serial, shared


class Misaligned(Unrecognised):
    """A row of the operand is not one whole row of the view. The caller knows which clause that breaks."""

    def __init__(self, how: str, node: Node, operand: Value | None = None) -> None:
        super().__init__(f"a linear layer reads {how}", node.location)
        self.how, self.operand = how, operand or products.activation(node)


SCRAMBLED, PARTIAL, POOLED = "pieces of several tokens at once", "only part of a token", "no token as it is"


@dataclass(frozen=True, eq=False)
class Linear:
    reads: TensorView  # [rows, inputs]
    gives: TensorView  # [rows, outputs], bias included
    weight: Source  # [outputs, inputs]
    bias: Source  # zeros where there is none
    order: Tensor  # the rows as the model has them
    nodes: Sequence[Node]

    @property
    def location(self) -> Location | None:
        return self.nodes[0].location

    def assign(self, reading: Reading, part: str, outputs: Tensor | slice = slice(None)) -> bool:
        """Give some outputs to a layer of the reference. Returns whether they have a bias."""
        bias = self.bias[outputs]
        present = not reading.is_nothing(bias)
        reading.assign(part, self.location, weight=self.weight[outputs], bias=bias if present else None)
        return present


def operand_values(nodes: Sequence[Node]) -> tuple[Value, ...]:
    return tuple(dict.fromkeys(products.activation(node) for node in nodes))


def linear_after(view: TensorView, nodes: Sequence[Node], scope: Scope) -> Linear:
    labels = view.labels(between(view.values, operand_values(nodes)))
    return read_linear(nodes, labels, view.shape, scope)


def linear_as_it_lies(nodes: Sequence[Node], order: Tensor, scope: Scope) -> Linear:
    """For when the way here is unknown: take the operand's rows to be the tokens, in the model's `order`."""
    value = products.activation(nodes[0])
    index = products.rows(nodes[0], products.operands(nodes[0]).index(value), element_numbers(value)).flatten(0, 1)
    if len(index) != len(order):
        raise Unrecognised(
            f"a linear layer reads {len(index)} rows where {len(order)} tokens were expected", nodes[0].location
        )
    return linear_after(TensorView((value,), index[order.argsort()]), nodes, scope)


def read_linear(nodes: Sequence[Node], labels: Mapping[Value, Tensor], shape: Sequence[int], scope: Scope) -> Linear:
    """`labels` number the elements of a [rows, inputs] view of this `shape`, as they reach the operands."""
    count, width = shape
    inputs, outputs = places(operand_values(nodes)), places([node.output for node in nodes])
    reads = torch.full((count, width), ABSENT)
    layers: list[Slice] = []
    order = []
    for node in nodes:
        if not products.is_plain(node):
            raise Unrecognised("a grouped, dilated or transposed convolution", node.location)
        operand = products.activation(node)
        side = products.operands(node).index(operand)
        matrix = products.operands(node)[1 - side]
        slabs = zip(
            products.rows(node, side, labels_of(operand, labels)),
            products.rows(node, side, inputs[operand]),
            products.rows(node, 1 - side, element_numbers(matrix)),
            products.results(node, side, outputs[node.output]),
            strict=True,
        )
        for label, where, entries, results in slabs:
            rows, columns = _rows_and_columns(node, label, width)
            columns, in_order = columns.sort()
            if len(columns) == width and is_serial(in_order):
                reads.index_copy_(0, rows, where)
            else:
                reads[rows[:, None], columns] = where[:, in_order]
            weight = expand_matrix(matrix, entries, in_order)
            if not weight.pieces or matrix.random:
                raise Unrecognised("a weight matrix that is not made of the model's tensors", node.location)
            vacant = (one for one in layers if one.gives[rows].max() < 0 and torch.equal(one.columns, columns))
            home = next((one for one in vacant if weight.is_like(one.weight)), None)
            if home is None:
                layers.append(home := Slice(columns, weight, torch.full((count, len(entries)), ABSENT)))
            home.gives[rows] = results
            order += rows.tolist()
    if all(len(layer.columns) == width for layer in layers):
        weight = stack_rows([layer.weight for layer in layers])
        index = layers[0].gives if len(layers) == 1 else torch.cat([layer.gives for layer in layers], dim=1)
        gives = TensorView(tuple(outputs), shared(index))
    elif whole := summed(layers, tuple(outputs), width, scope):
        weight, gives = whole
    else:
        raise Misaligned(PARTIAL, nodes[0])
    if not gives.is_complete:
        raise Misaligned("only some of the tokens", nodes[0])
    gives, bias = _with_bias(gives, scope)
    return Linear(
        TensorView(tuple(inputs), shared(reads)), gives, weight, bias, torch.tensor(list(dict.fromkeys(order))), nodes
    )


def _rows_and_columns(node: Node, label: Tensor, width: int) -> tuple[Tensor, Tensor]:
    if label.shape[1] == width and is_serial(label, first=1):
        return serial(label.shape[:1]), serial((width,))
    if label.min() < 1:
        raise Misaligned(POOLED, node)
    rows, columns = (label - 1) // width, (label - 1) % width
    if (rows != rows[:, :1]).any() or (columns != columns[:1]).any():
        raise Misaligned(PARTIAL if (rows == rows[:, :1]).all() and label.shape[1] < width else SCRAMBLED, node)
    if len(columns[0].unique()) < columns.shape[1]:
        raise Misaligned(PARTIAL, node)
    return rows[:, 0], columns[0]


def _is_bias_add(node: Node) -> bool:
    return node.name == "add" and not all(value.varying for value in node.inputs) and not node.kwargs


def _with_bias(gives: TensorView, scope: Scope) -> tuple[TensorView, Source]:
    """The first constant added to each column, and the view as it is after that."""
    passes: Callable[[Node], bool] = lambda node: node.kind is Kind.MOVE  # noqa: E731
    path = [node for node in scope.downstream(gives.values, passes) if passes(node) or _is_bias_add(node)]
    bias, biased = Source((gives.shape[1],)), torch.zeros(gives.shape[1], dtype=torch.bool)
    adds: list[Value] = []
    # One layer run on each row in turn adds its bias in as many operators.
    acting: dict[Value, Tensor] = {}
    for constant in constants(gives, path, ["add"]):
        earlier = acting.get(constant.value)
        acting[constant.value] = constant.index if earlier is None else torch.maximum(earlier, constant.index)
        adds.append(constant.node.output)
    taken = set()
    for value, index in acting.items():
        if (index == index[:1]).all() and not (biased & (index[0] >= 0)).any():
            bias, biased = bias + expand(value, index[0]), biased | (index[0] >= 0)
            taken.add(value)
    adds = [value for value in adds if value.node and not taken.isdisjoint(value.node.inputs)]
    if not adds:
        return gives, bias
    after = gives.at(*adds)
    if biased.all():
        return after, bias
    shift = sum(value.numel() for value in gives.values)
    return TensorView((*gives.values, *adds), torch.where(biased, after.index + shift, gives.index)), bias
