"""The wiring of attention: which projected columns meet in which head, and which tokens meet in it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vitspec.recovery import faults
from vitspec.recovery.reading import Faulty, SingleToken, Unrecognised
from vitspec.recovery.sources import ABSENT
from vitspec.recovery.views import TensorView, labels_of, places, scrambled_at
from vitspec.results import Location
from vitspec.tracing import products
from vitspec.tracing.graph import Node, Value, between, reads
from vitspec.tracing.numbering import shared


@dataclass(frozen=True, eq=False)
class Operand:
    """One operand of q·k, for all heads."""

    operand: TensorView  # [tokens, heads, size]
    columns: Tensor  # [heads, size]: the projection's output in each place; where a rotation mixes two, the lower
    partners: Tensor  # the higher of those two, and elsewhere the same as `columns`
    members: Tensor  # [windows, slots]: the tokens of each. Attention to all tokens has one window, in their order

    @property
    def heads(self) -> int:
        return self.columns.shape[0]

    @property
    def size(self) -> int:
        return self.columns.shape[1]

    def every(self, step: int) -> "Operand":
        return self.with_heads(torch.arange(0, self.heads, step))

    def with_heads(self, heads: Tensor) -> "Operand":
        return Operand(self.operand[:, heads], self.columns[heads], self.partners[heads], self.members)


@dataclass(frozen=True, eq=False)
class Scores:
    sides: tuple[Operand, Operand]
    view: TensorView  # [heads, windows, slots of the first side, slots of the second]
    is_cut: bool  # into windows, or padded to one

    def with_heads(self, heads: Tensor) -> "Scores":
        return Scores((self.sides[0].with_heads(heads), self.sides[1].with_heads(heads)), self.view[heads], self.is_cut)


@dataclass(frozen=True, eq=False)
class ValueProduct:
    swapped: bool  # the sum runs over the scores' first side, so that side holds the keys
    weights: TensorView  # [heads, windows, queries, keys]
    columns: Tensor  # [heads, size] of the projection
    values: TensorView  # [keys, heads, size]
    gives: TensorView  # [queries, heads * size]

    def every(self, step: int) -> "ValueProduct":
        return replace(self, columns=self.columns[::step], values=self.values[:, ::step])

    def queries_and_keys(self, scores: Scores) -> tuple[Operand, Operand]:
        first, second = scores.sides
        return (second, first) if self.swapped else (first, second)


@dataclass(frozen=True, eq=False)
class _HeadPlaces:
    """Where one head's elements lie in the product of weights and values. It is filled as the products are read."""

    columns: Tensor  # [size] of the projection
    weights: Tensor  # [windows, queries, keys]
    values: Tensor  # [keys, size]
    results: Tensor  # [queries, size]

    @property
    def is_complete(self) -> bool:
        return all(index.min() >= 0 for index in (self.weights, self.values, self.results))


@dataclass(frozen=True, eq=False)
class _WeightPairs:
    """Whose attention weights the rows and columns of a batch of matrices hold."""

    swapped: bool  # as in `ValueProduct`
    head: Tensor  # [matrices, rows]
    window: Tensor  # [matrices, rows]
    query: Tensor  # [matrices, rows, 1]: its slot in the window
    key: Tensor  # [matrices, 1, columns]
    is_regular: bool  # each row is of one query, each column of one key, and each matrix of one window


@dataclass(frozen=True, eq=False)
class _Slab:
    """One matrix product of a batch of them. Each pair is by side."""

    tokens: tuple[Tensor, ...]
    columns: tuple[Tensor, ...]  # as in `Operand`
    partners: tuple[Tensor, ...]
    places: tuple[Tensor, ...]  # [tokens, size], in the operands
    results: Tensor


def read_scores(
    queries: TensorView, keys: TensorView, nodes: Sequence[Node], is_first_grid: bool, is_padded: bool
) -> Scores:
    """Read which projected columns meet in each head of q·k, and which tokens meet in it.

    `queries` and `keys` are the results of the layers that make them, which are mostly one and the same. Their elements
    are labelled and followed to the operands of `nodes`. Each matrix product in the batch then shows its tokens and its
    columns. Products with the same columns are one head, and if each has only some of the tokens, those are windows.
    With a width of 16 and one layer for q, k and v, the first of two heads meets the columns 0-7 with 16-23.
    """
    sides = [tuple(dict.fromkeys(products.operands(node)[side] for node in nodes)) for side in (0, 1)]
    is_reversed = queries is not keys and products.rows_shape(nodes[0], 0)[1] != queries.shape[0]
    projected = (keys, queries) if is_reversed else (queries, keys)
    slabs = _slabs(projected, sides, nodes)
    windows = _windows(slabs, queries.shape[0], is_padded) if queries is keys else None
    members = [torch.arange(view.shape[0])[None] if windows is None else windows for view in projected]
    orders = [tokens.flatten().argsort() for tokens in members]
    heads: dict[tuple[int, ...], tuple[_Slab, Tensor, list[Tensor]]] = {}
    for slab in slabs:
        columns = (*slab.partners[0].tolist(), *slab.partners[1].tolist())
        if columns not in heads:
            operands = [torch.full((view.shape[0], slab.places[0].shape[-1]), ABSENT) for view in projected]
            heads[columns] = slab, torch.full((members[0].numel(), members[1].shape[1]), ABSENT), operands
        _, results, operands = heads[columns]
        results[orders[0][slab.tokens[0]][:, None], orders[1][slab.tokens[1]] % members[1].shape[1]] = slab.results
        for side in (0, 1):
            operands[side][slab.tokens[side]] = slab.places[side]
    if len({len(columns) for columns in heads}) > 1:
        raise Unrecognised("heads of different sizes", nodes[0].location)
    found = []
    for side in (0, 1):
        index = torch.stack([operands[side] for _, _, operands in heads.values()], dim=1)
        lows = torch.stack([slab.columns[side] for slab, _, _ in heads.values()])
        highs = torch.stack([slab.partners[side] for slab, _, _ in heads.values()])
        found.append(Operand(TensorView(sides[side], index), lows, highs, members[side]))
    first, second = found
    index = shared(torch.stack([results for _, results, _ in heads.values()]))
    _check_pairs(index >= 0, nodes[0], is_first_grid)
    view = TensorView(tuple(node.output for node in nodes), index.unflatten(1, members[0].shape))
    return Scores((first, second), view, windows is not None)


def read_value_product(
    projected: TensorView, scores: TensorView, members: tuple[Tensor, Tensor], nodes: Sequence[Node]
) -> ValueProduct:
    """Read which values each attention weight meets, and check that they are those of the weight's own key.

    `scores` is [heads, windows, one side, the other], with those `members`. `projected` has a row for each key. The
    side that the product sums over holds the keys, so `k @ q.mT` is read just as `q @ k.mT` is.
    """
    heads, windows = scores.shape[:2]
    weight_sides = [int(not reads(products.operands(node)[0], scores.values)) for node in nodes]
    sided = list(zip(nodes, weight_sides, strict=True))
    weights = places(list(dict.fromkeys(products.operands(node)[side] for node, side in sided)))
    values = places(list(dict.fromkeys(products.operands(node)[1 - side] for node, side in sided)))
    outputs = places([node.output for node in nodes])
    weight_labels = scores.labels(between(scores.values, weights))
    value_labels = projected.labels(between(projected.values, values))

    found: dict[int, _HeadPlaces] = {}
    swapped = False
    for node, side in sided:
        weight, value = products.operands(node)[side], products.operands(node)[1 - side]
        pairs = _weight_pairs(node, products.rows(node, side, labels_of(weight, weight_labels)), scores.shape)
        swapped = pairs.swapped
        queries, keys = members[::-1] if swapped else members
        value_rows = products.rows(node, 1 - side, labels_of(value, value_labels)).mT
        tokens, columns = _rows(projected, node, 1 - side, value_rows)
        if not pairs.is_regular or (keys[pairs.window[:, :1], pairs.key[:, 0]] != tokens).any():
            raise Faulty(faults.MiswiredHeads(node.location, faults.Heads.VALUES_OF_OTHER_TOKENS))

        size = columns.shape[-1]
        weight_places = products.rows(node, side, weights[weight])
        value_places = products.rows(node, 1 - side, values[value]).mT
        for slab, result_places in enumerate(products.results(node, side, outputs[node.output])):
            for number in pairs.head[slab].unique().tolist():  # heads that share values may be rows of one product
                if number not in found:
                    found[number] = _HeadPlaces(
                        columns[slab, 0],
                        weights=torch.full((windows, queries.shape[1], keys.shape[1]), ABSENT),
                        values=torch.full((projected.shape[0], size), ABSENT),
                        results=torch.full((queries.numel(), size), ABSENT),
                    )
                head, rows = found[number], pairs.head[slab] == number
                if not torch.equal(head.columns, columns[slab, 0]):
                    raise Unrecognised("one attention map that weighs several sets of values", node.location)
                window, query = pairs.window[slab, rows], pairs.query[slab, rows]
                head.weights[window[:, None], query, pairs.key[slab]] = weight_places[slab, rows]
                head.values[tokens[slab]] = value_places[slab]
                head.results[queries[window, query[:, 0]]] = result_places[rows]

    if len(found) != heads or not all(head.is_complete for head in found.values()):
        raise Unrecognised("attention maps that are combined before they meet the values", nodes[0].location)
    in_order = [found[number] for number in range(heads)]
    return ValueProduct(
        swapped,
        weights=TensorView(tuple(weights), shared(torch.stack([head.weights for head in in_order]))),
        columns=torch.stack([head.columns for head in in_order]),
        values=TensorView(tuple(values), torch.stack([head.values for head in in_order]).transpose(0, 1)),
        gives=TensorView(tuple(outputs), torch.cat([head.results for head in in_order], dim=1)),
    )


def _weight_pairs(node: Node, label: Tensor, shape: Sequence[int]) -> _WeightPairs:
    """Decode the labels [matrices, rows, columns] of scores of this shape: [heads, windows, one side, the other].

    A row must be of one query and a column of one key. So the first of each tells all, and the rest must agree.
    """
    if label.min() < 1:
        raise Unrecognised("attention weights that are pooled or rebuilt before they meet the values", node.location)
    _, windows, firsts, seconds = shape
    first_column, first_row = label[..., :1] - 1, label[:, :1] - 1
    along_first = first_row // seconds % firsts
    swapped = bool((along_first != along_first[..., :1]).any()) or firsts > seconds == 1
    if swapped:
        query, key = first_column % seconds, along_first
        query_step, key_step = 1, seconds
    else:
        query, key = first_column // seconds % firsts, first_row % seconds
        query_step, key_step = seconds, 1
    square = first_column // (firsts * seconds)  # the scores of one head in one window
    head, window = square[..., 0] // windows, square[..., 0] % windows

    row_starts = square * firsts * seconds + query * query_step + 1
    matrices = zip(label, row_starts, key * key_step, strict=True)
    is_one_window = bool((window == window[:, :1]).all())
    is_regular = is_one_window and all(matrix.equal(starts + offsets) for matrix, starts, offsets in matrices)
    return _WeightPairs(swapped, head, window, query, key, is_regular)


def shared_heads(key: Operand, mix: ValueProduct, location: Location | None) -> tuple[int, int]:
    """Count how many heads in a row share their keys, and how many their values."""
    heads, columns = key.heads, (key.columns[:, 0], mix.columns[:, 0])
    steps = [heads // len(firsts.unique()) for firsts in columns]
    if steps[0] < steps[1]:
        raise Unrecognised("heads that share their values", location)
    for step, firsts, operand in zip(steps, columns, (key.operand, mix.values), strict=True):
        if torch.equal(firsts, firsts[::step].repeat_interleave(step)):
            if step == 1:
                continue
            read = operand.read()
            if not torch.equal(read, read[:, ::step].repeat_interleave(step, 1)):
                raise Unrecognised("shared keys or values that are changed for each head", location)
        elif operand is mix.values and steps[0] == steps[1] > 1:
            raise Faulty(faults.MiswiredHeads(location, faults.Heads.VALUES_OF_OTHER_HEADS))
        else:
            raise Unrecognised("keys or values that are shared unevenly among the heads", location)
    return steps[0], steps[1]


def operand_rows(projected: TensorView, node: Node, side: int) -> tuple[Tensor, Tensor]:
    operand = products.operands(node)[side]
    label = labels_of(operand, projected.labels(between(projected.values, [operand])))
    return _rows(projected, node, side, products.rows(node, side, label))


def _slabs(projected: Sequence[TensorView], sides: Sequence[Sequence[Value]], nodes: Sequence[Node]) -> list[_Slab]:
    """Cut the products of q·k into single matrices, and read the tokens and the columns of both operands of each."""
    # Where two labelled elements are combined, as by a rotation, one label goes on. So both ends are followed.
    lowest, highest = {}, {}
    for view in dict.fromkeys(projected):
        path = between(view.values, [*sides[0], *sides[1]])
        lowest[view] = highest[view] = view.labels(path)
        if any(_combines(node, highest[view]) for node in path):
            lowest[view] = view.labels(path, lowest=True)

    inputs, outputs = [places(values) for values in sides], places([node.output for node in nodes])
    slabs = []
    for node in nodes:
        operands = products.operands(node)
        labels = [products.rows(node, side, labels_of(operands[side], highest[projected[side]])) for side in (0, 1)]
        apart = _heads_apart(labels, [view.shape[1] for view in projected])
        tokens, columns, partners, operand_places = [], [], [], []  # each by side, and then by matrix
        for side, (view, operand) in enumerate(zip(projected, operands, strict=True)):
            side_tokens, high = _rows(view, node, side, apart(side, labels[side]))
            low_labels = apart(side, products.rows(node, side, labels_of(operand, lowest[view])))
            tokens.append(side_tokens)
            columns.append(((low_labels - 1) % view.shape[1]).amin(1))
            partners.append(high.amax(1))
            operand_places.append(apart(side, products.rows(node, side, inputs[side][operand])))
        for number, results in enumerate(apart(None, products.results(node, 0, outputs[node.output]))):
            slab = _Slab(
                tokens=tuple(side[number] for side in tokens),
                columns=tuple(side[number] for side in columns),
                partners=tuple(side[number] for side in partners),
                places=tuple(side[number] for side in operand_places),
                results=results,
            )
            slabs.append(slab)
    return slabs


def _combines(node: Node, labelled: Collection[Value]) -> bool:
    return sum(value in labelled for value in set(node.inputs)) > 1 or "complex" in node.name


def _heads_apart(labels: Sequence[Tensor], widths: Sequence[int]) -> Callable[[int | None, Tensor], Tensor]:
    """Make the function that gives each head a product of its own, in an operand or (for None) in the result.

    Heads that share their keys may be rows of one product.
    """
    tokens = [(label[0, :, 0] - 1) // width for label, width in zip(labels, widths, strict=True)]
    for folded in (0, 1):
        ours, theirs = tokens[folded], tokens[1 - folded]
        repeats = len(ours) // len(theirs)
        if repeats > 1 and torch.equal(ours.sort().values, theirs.unique().repeat_interleave(repeats)):
            rows = ours.argsort(stable=True).view(-1, repeats).T  # [heads, tokens]

            def apart(side: int | None, tensor: Tensor, rows: Tensor = rows, folded: int = folded) -> Tensor:
                if side is None and folded:
                    return tensor.mT[:, rows].flatten(0, 1).mT
                if side in (None, folded):
                    return tensor[:, rows].flatten(0, 1)
                return tensor.repeat_interleave(len(rows), 0)

            return apart
    return lambda _, tensor: tensor


def _windows(slabs: Sequence[_Slab], count: int, is_padded: bool) -> Tensor | None:
    """Return [windows, slots], if each product is of some tokens with themselves, and those sets divide them all."""
    found: dict[int, Tensor] = {}
    size = len(slabs[0].tokens[0])
    if size == 1 or (size == count and not is_padded):
        return None
    for slab in slabs:
        first, second = (tokens.sort().values for tokens in slab.tokens)
        known = found.setdefault(int(first[0]), slab.tokens[0])
        if len(first) != size or not torch.equal(first, second) or not torch.equal(first, known.sort().values):
            return None
    members = torch.stack(list(found.values()))
    return members if members.numel() == count == len(members.unique()) else None


def _rows(projected: TensorView, node: Node, side: int, label: Tensor) -> tuple[Tensor, Tensor]:
    """Check that heads stay within a token. Return an operand's tokens [G, tokens] and columns [G, tokens, size]."""
    operand, width, label = products.operands(node)[side], projected.shape[1], label - 1
    if label.min() < 0:
        raise Unrecognised("attention over something other than projected tokens", node.location)
    tokens, columns = label // width, label % width
    is_one_column = (columns == columns[..., :1]).all()
    if (tokens == tokens[:, :1]).all() and (tokens != tokens[..., :1]).any() and (is_one_column or label.shape[1] > 1):
        raise Unrecognised(
            "attention that sums over tokens first (linear or cross-covariance attention)", node.location
        )
    is_by_token = bool((tokens == tokens[..., :1]).all())
    if is_by_token and tokens.shape[1] > len(tokens[0].unique()) == projected.shape[0]:
        raise Unrecognised("attention in which each token has several queries or keys in one head", node.location)
    # A rotated column carries its partner's number too, so rows may differ by that one step.
    spread = torch.stack([columns.amin(1), columns.amax(1)])
    steady = ((columns == spread[0][:, None]) | (columns == spread[1][:, None])).all()
    shared = torch.equal(*spread) or all(
        set(low.tolist()) >= set(high.tolist()) or torch.equal(low, high) for low, high in zip(*spread, strict=True)
    )
    if not is_by_token or (tokens.sort(dim=1).values.diff(dim=1)[..., 0] == 0).any() or not (steady and shared):
        location = scrambled_at(projected, operand) or node.location
        raise Faulty(faults.MiswiredHeads(location, faults.Heads.SPLIT_ACROSS_TOKENS))
    return tokens[..., 0], columns


def _check_pairs(met: Tensor, node: Node, is_first_grid: bool) -> None:
    """Check that every query meets every key. `met` [heads, tokens, tokens] tells which scores are computed."""
    if met.all():
        return
    count = met.shape[1]
    if met.shape[2] == count and (met == torch.eye(count, dtype=torch.bool)).all():
        if not is_first_grid:  # behind a stem or a pooling, a small image may leave just that
            raise SingleToken("attention inside windows of a single token", node.location)
        raise Faulty(faults.CutOff(node.location, faults.Cut.SELF_ONLY))
    if (met == met[:1, :1]).all() or (met == met[:1, :, :1]).all():
        left_out = count - int(met[0].any(0).sum().clamp(max=met[0].any(1).sum()))
        raise Unrecognised(
            f"attention that leaves {left_out} of {count} tokens out of its queries or keys", node.location
        )
    raise Unrecognised("attention inside windows that overlap, or differ in size or from head to head", node.location)
