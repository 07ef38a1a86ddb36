"""Read the products of one level as a single linear layer, however its rows and columns are divided among them.

A product's *level* counts the products on the way from the image to it, so separate layers for q, k and v share one. Of
its two operands, the *activation* depends on the image, and the other is the matrix.

Labels count from 1, and 0 marks an element that comes from no labelled one. Places in a view count from 0, and a
negative one, `ABSENT`, is not filled.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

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


class Misalignment(Enum):
    """What a linear layer reads in place of whole tokens. The values are the words for it in a finding."""

    SCRAMBLED = "pieces of several tokens at once"
    PARTIAL = "only part of a token"
    POOLED = "no token as it is"
    SOME_TOKENS = "only some of the tokens"

    def __str__(self) -> str:
        return self.value


class Misaligned(Unrecognised):
    """A row of the operand is not one whole row of the view. The caller knows whether that is a fault."""

    def __init__(self, how: Misalignment, node: Node, operand: Value | None = None) -> None:
        super().__init__(f"a linear layer reads {how}", node.location)
        self.how, self.operand = how, operand or products.activation(node)


@dataclass(frozen=True, eq=False)
class Linear:
    """A linear layer that was found in a trace: `gives` is `reads @ weight.T + bias`."""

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
        """Give the weights of some outputs to a layer of the reference, and tell whether they have a bias."""
        bias = self.bias[outputs]
        has_bias = not reading.is_nothing(bias)
        reading.assign(part, self.location, weight=self.weight[outputs], bias=bias if has_bias else None)
        return has_bias


def operand_values(nodes: Sequence[Node]) -> tuple[Value, ...]:
    """Return the distinct activations that some linear products read."""
    return tuple(dict.fromkeys(products.activation(node) for node in nodes))


def linear_after(view: TensorView, nodes: Sequence[Node], scope: Scope) -> Linear:
    """Read the products `nodes` as one linear layer on the rows of `view`, which is [rows, inputs].

    The view's elements are labelled and followed to the products, where the labels show which row and which columns
    each product reads. So these all give one `Linear`, with its weight in the order of the view's columns:

        F.linear(x, w)                                  one product
        (w @ x.T).T                                     channels first, as in a 1x1 convolution
        cat([x @ w[:2].T, x @ w[2:].T], 1)              outputs in slices, as with separate q, k and v
        stack([w @ token for token in x])               a loop over the rows
        x[:, :2] @ w[:, :2].T + x[:, 2:] @ w[:, 2:].T   inputs in slices

    Labels pass through a norm or an activation on the way, so the caller probes from `view` to the layer's `reads`.
    Raises `Misaligned` if the products do not read whole rows, and `Unrecognised` if they are no plain layer.
    """
    labels = view.labels(between(view.values, operand_values(nodes)))
    reads, slices, order = _read_products(nodes, labels, view.shape)
    weight, gives = _joined(slices, nodes, view.shape[1], scope)
    gives, bias = with_bias(gives, scope)
    return Linear(reads, gives, weight, bias, order, nodes)


def linear_as_it_lies(nodes: Sequence[Node], order: Tensor, scope: Scope) -> Linear:
    """Read a linear layer that no labels reach. Its operand's rows are taken to be the tokens, in this `order`."""
    first = nodes[0]
    operand = products.activation(first)
    index = products.rows(first, products.operands(first).index(operand), element_numbers(operand)).flatten(0, 1)
    if len(index) != len(order):
        reason = f"a linear layer reads {len(index)} rows where {len(order)} tokens were expected"
        raise Unrecognised(reason, first.location)
    return linear_after(TensorView((operand,), index[order.argsort()]), nodes, scope)


def _read_products(
    nodes: Sequence[Node], labels: Mapping[Value, Tensor], shape: Sequence[int]
) -> tuple[TensorView, list[Slice], Tensor]:
    """Sort the products into slices, given the labels of a [rows, inputs] view of this `shape` at their operands.

    Returns that view as it lies in the operands, the slices, and the rows in the order in which the model reads them.
    """
    count, width = shape
    inputs, outputs = places(operand_values(nodes)), places([node.output for node in nodes])
    reads = torch.full((count, width), ABSENT)
    slices: list[Slice] = []
    order = []
    for node in nodes:
        if not products.is_plain(node):
            raise Unrecognised("a grouped, dilated or transposed convolution", node.location)
        operand = products.activation(node)
        side = products.operands(node).index(operand)
        matrix = products.operands(node)[1 - side]
        # A batched product is taken one matrix at a time.
        batch = zip(
            products.rows(node, side, labels_of(operand, labels)),
            products.rows(node, side, inputs[operand]),
            products.rows(node, 1 - side, element_numbers(matrix)),
            products.results(node, side, outputs[node.output]),
            strict=True,
        )
        for label, input_places, weight_entries, output_places in batch:
            rows, columns = _rows_and_columns(node, label, width)
            columns, in_order = columns.sort()
            if len(columns) == width and is_serial(in_order):
                reads.index_copy_(0, rows, input_places)
            else:
                reads[rows[:, None], columns] = input_places[:, in_order]
            if not weight_entries.numel():
                raise Unrecognised("a linear layer of no width", node.location)
            weight = expand_matrix(matrix, weight_entries, in_order)
            if not weight.pieces or matrix.random:
                raise Unrecognised("a weight matrix that is not made of the model's tensors", node.location)
            home = _slice_that_lacks(rows, slices, columns, weight)
            if home is None:
                home = Slice(columns, weight, torch.full((count, len(weight_entries)), ABSENT))
                slices.append(home)
            home.gives[rows] = output_places
            order += rows.tolist()
    return TensorView(tuple(inputs), shared(reads)), slices, torch.tensor(list(dict.fromkeys(order)))


def _slice_that_lacks(rows: Tensor, slices: Sequence[Slice], columns: Tensor, weight: Source) -> Slice | None:
    """Return the slice that applies this weight to these columns of other rows, as in a loop over the tokens."""
    for known in slices:
        if known.gives[rows].max() < 0 and torch.equal(known.columns, columns) and weight.is_like(known.weight):
            return known
    return None


def _rows_and_columns(node: Node, label: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Return the view's row for each row of an operand, and its column for each column, from the operand's labels.

    With a width of 3, the labels [[6, 4], [3, 1]] are the columns [2, 0] of the rows [1, 0]. Raises `Misaligned` for
    labels that are no such table.
    """
    if label.shape[1] == width and is_serial(label, first=1):
        return serial(label.shape[:1]), serial((width,))
    if label.min() < 1:
        raise Misaligned(Misalignment.POOLED, node)
    rows, columns = (label - 1) // width, (label - 1) % width
    if (rows != rows[:, :1]).any():
        raise Misaligned(Misalignment.SCRAMBLED, node)
    if (columns != columns[:1]).any():
        raise Misaligned(Misalignment.PARTIAL if label.shape[1] < width else Misalignment.SCRAMBLED, node)
    if len(columns[0].unique()) < columns.shape[1]:
        raise Misaligned(Misalignment.PARTIAL, node)
    return rows[:, 0], columns[0]


def _joined(slices: Sequence[Slice], nodes: Sequence[Node], width: int, scope: Scope) -> tuple[Source, TensorView]:
    """Return the weight and the results of all slices: side by side if each reads every column, or else added up."""
    results = tuple(dict.fromkeys(node.output for node in nodes))
    if all(len(part.columns) == width for part in slices):
        weight = stack_rows([part.weight for part in slices])
        index = slices[0].gives if len(slices) == 1 else torch.cat([part.gives for part in slices], dim=1)
        gives = TensorView(results, shared(index))
    else:
        whole = summed(slices, results, width, scope)
        if whole is None:
            raise Misaligned(Misalignment.PARTIAL, nodes[0])
        weight, gives = whole
    if not gives.is_complete:
        raise Misaligned(Misalignment.SOME_TOKENS, nodes[0])
    return weight, gives


def _is_move(node: Node) -> bool:
    return node.kind is Kind.MOVE


def _is_bias_add(node: Node) -> bool:
    return node.name == "add" and not all(value.varying for value in node.inputs) and not node.kwargs


def with_bias(gives: TensorView, scope: Scope) -> tuple[TensorView, Source]:
    """Find the first constant that is added to each column of a product's result, the same in every row.

    Returns the view as it is after that, and the bias. Some columns may have none, as the keys often do.
    """
    path = [node for node in scope.downstream(gives.values, _is_move) if _is_move(node) or _is_bias_add(node)]
    # One layer that is run on each row in turn adds its bias in as many operators.
    addends: dict[Value, Tensor] = {}  # the entry of each constant that each element meets
    adds: list[Node] = []
    for constant in constants(gives, path, ["add"]):
        earlier = addends.get(constant.value)
        addends[constant.value] = constant.index if earlier is None else torch.maximum(earlier, constant.index)
        adds.append(constant.node)

    bias, is_biased = Source((gives.shape[1],)), torch.zeros(gives.shape[1], dtype=torch.bool)
    taken = set()
    for value, index in addends.items():
        acts = index[0] >= 0
        if (index == index[:1]).all() and not (is_biased & acts).any():
            bias += expand(value, index[0])
            is_biased |= acts
            taken.add(value)

    sums = [node.output for node in adds if not taken.isdisjoint(node.inputs)]
    if not sums:
        return gives, bias
    after = gives.at(*sums)
    if is_biased.all():
        return after, bias
    shift = sum(value.numel() for value in gives.values)
    return TensorView((*gives.values, *sums), torch.where(is_biased, after.index + shift, gives.index)), bias
