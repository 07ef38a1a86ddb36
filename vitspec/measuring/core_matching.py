"""Tell whether two cores of unknown design are one function, and if so which weight of one is which of the other."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from vitspec.measuring.colouring import Ending, Search
from vitspec.measuring.core_units import Units
from vitspec.numerics import noise, relative_error
from vitspec.recovery.program import Program, has_float32_constants
from vitspec.recovery.sources import ABSENT
from vitspec.reference.parts import CoreSpec
from vitspec.results import Location
from vitspec.tolerances import NEARLY, TOLERANCE
from vitspec.tracing.graph import Node, ancestors, computing
from vitspec.tracing.replay import carries_numbers

BUDGET = 1.2e12  # arithmetic operations for one pair of cores, about a minute's worth
_LEAST_RUNS, _MOST_RUNS = 100, 2000  # each head that must be told apart takes five runs
_RUNS_FOR_LINES = 10  # in cores that are known to differ
_WORK_PER_UNIT = 2000  # operations that sorting one unit's gradient is worth
_SPLITTING = {False: 1e-7, True: 1e-5}  # between gradients, by whether a core has constants in float32
# Factors on the input and on the vectors. Small numbers show an eps, and large ones a clamp.
EXTREMES = ((1e-3, 1e-3), (30.0, 1.0), (1.0, 6.0))
_AT_EXTREMES = 1e-5  # two spellings cancel digits differently there
_STEADY = 1e3  # times what a core's own roundings do, for an error to be its own


@dataclass(frozen=True, eq=False)
class HeldCore:
    """A core as its model holds it."""

    spec: CoreSpec
    untrained: Mapping[int, Tensor] = field(default_factory=dict)  # the values of its buffers, by their number
    saved: frozenset[int] = frozenset()  # those of them that a checkpoint brings, such as a batch norm's statistics

    @property
    def program(self) -> Program:
        assert isinstance(self.spec.function, Program)
        return self.spec.function


@dataclass(frozen=True, eq=False)
class Match:
    """For each tensor of weights of the first core, by its number: where its elements lie among the second's.

    The second's tensors are counted as if laid end to end. An element that changes no result may have no place.
    """

    places: Mapping[int, Tensor]
    is_exact: bool  # no constant in float32 sets the two apart


@dataclass(frozen=True)
class NoMatch:
    reason: str
    is_certain: bool = True  # otherwise the search has given up
    lines: tuple[Location | None, Location | None] = (None, None)  # where each first computes what the other does not


class Matcher:
    """Matches pairs of cores. Blocks are mostly alike, so each match is tried first on the pairs that follow."""

    def __init__(self) -> None:
        self._found: list[tuple[Units, Units, Tensor]] = []

    def match(self, first: HeldCore | None, second: HeldCore | None) -> Match | NoMatch:
        """Match the weights, with the saved buffers among them if both cores have as many."""
        if first is None or second is None:
            return NoMatch("only one could be cut out of its model", is_certain=False)
        if (first.program.reads.shape, first.program.gives.shape) != (
            second.program.reads.shape,
            second.program.gives.shape,
        ):
            return NoMatch("they take other numbers of tokens or features")
        ours, theirs = (sum(core.untrained[number].numel() for number in core.saved) for core in (first, second))
        sides = []
        for core in (first, second):
            fixed = {number: tensor.double() for number, tensor in core.untrained.items()}
            if ours == theirs:
                fixed = {number: tensor for number, tensor in fixed.items() if number not in core.saved}
            sides.append(Units(core.program, fixed))
        try:
            with torch.no_grad():
                return self._match(*sides)
        except (RuntimeError, IndexError) as error:  # torch's own, where a shape depends on the numbers
            return NoMatch(f"one cannot be run on other numbers ({str(error).splitlines()[0]})", is_certain=False)

    def _match(self, first: Units, second: Units) -> Match | NoMatch:
        is_rounded = any(has_float32_constants(side.program.nodes, side.fixed.values()) for side in (first, second))
        tolerance = NEARLY if is_rounded else TOLERANCE
        for ours, theirs, partners in self._found:
            if _is_shaped_like(first, ours) and _is_shaped_like(second, theirs):
                ours, theirs = _laid_out_like(first, ours), _laid_out_like(second, theirs)
                found = _proved(ours, theirs, partners, tolerance)
                if isinstance(found, Match):
                    return found

        whole = first.with_rows(), second.with_rows()
        ours, theirs = (side.without_idle() for side in whole)
        weights = [rows * side.width + singles for side in (ours, theirs) for rows, singles in [side.counts]]
        if weights[0] != weights[1]:
            search = Search(*whole, _SPLITTING[is_rounded], _RUNS_FOR_LINES)
            if whole[0].counts == whole[1].counts:  # a slip has woken some, or left them idle
                search.run()
            return NoMatch(f"one uses {weights[0]:,} weights, and the other {weights[1]:,}", lines=_lines_of(search))
        if ours.counts != theirs.counts:  # as when one keeps rows of both kinds in one tensor
            ours, theirs = first.without_idle(), second.without_idle()
        if not weights[0]:
            return _proved(ours, theirs, torch.zeros(0, dtype=torch.long), tolerance)
        search = Search(ours, theirs, _SPLITTING[is_rounded], _runs(ours, theirs))
        ending = search.run()
        if ending is Ending.UNDECIDED:
            return NoMatch("the search for a pairing of their weights ran out of its budget", is_certain=False)
        if isinstance(ending, Ending):
            return NoMatch("no pairing of their weights makes them agree", lines=_lines_of(search))
        self._found.insert(0, (ours, theirs, ending))
        return _proved(ours, theirs, ending, tolerance)


def _runs(*sides: Units) -> int:
    """Share the budget out: a run is a forward and a backward pass of each side, and a sort of their units."""
    work = sum(3 * side.program.flops + _WORK_PER_UNIT * len(side.is_row) for side in sides)
    return int(min(max(BUDGET / work, _LEAST_RUNS), _MOST_RUNS))


def _is_shaped_like(side: Units, other: Units) -> bool:
    shapes = [[value.shape for value in units.program.tensors] for units in (side, other)]
    return shapes[0] == shapes[1] and side.fixed.keys() == other.fixed.keys() and side.width == other.width


def _laid_out_like(side: Units, other: Units) -> Units:
    return Units(side.program, side.fixed, other.axes, other.is_live, other.draws)


def _carried(tensors: Sequence[Tensor], first: Units, second: Units, partners: Tensor, idle: float) -> list[Tensor]:
    """Give the second core the first one's weights."""
    rows, singles = first.units_of(tensors)
    order = partners.argsort()
    return second.tensors(rows[order[: len(rows)]], singles[order[len(rows) :] - len(rows)], idle)


def _probes(side: Units, draws: int) -> Iterator[tuple[Tensor, list[Tensor], bool]]:
    """Yield inputs and weights that the search never saw, and whether they are extreme."""
    shape = side.program.reads.shape
    for draw in range(draws + 1):
        yield noise(shape, 100 + draw), side.drawn(100 + draw), False
    for on_input, on_vectors in EXTREMES:
        tensors = side.drawn(99)
        for number, tensor in enumerate(tensors):
            if number not in side.fixed and tensor.squeeze().ndim < 2:
                tensors[number] = tensor * on_vectors
        yield noise(shape, 99) * on_input, tensors, True


def _proved(first: Units, second: Units, partners: Tensor, tolerance: float) -> Match | NoMatch:
    """Hold the two cores against each other on fresh numbers, with their weights paired in this way."""
    worst = 0.0
    for x, ours, is_extreme in _probes(first, max(first.draws, second.draws)):
        theirs = _carried(ours, first, second, partners, idle=1.0)
        expected, actual = first.program(x, ours), second.program(x, theirs)
        is_finite = (
            expected.isfinite() & actual.isfinite() if is_extreme else torch.ones_like(expected, dtype=torch.bool)
        )
        error = relative_error(actual[is_finite], expected[is_finite])
        if is_extreme and error > _AT_EXTREMES:
            own = relative_error(first.program(x, first.nudged(ours))[is_finite], expected[is_finite])
            if error <= _STEADY * own or (tolerance > TOLERANCE and error <= _STEADY * _AT_EXTREMES):
                continue
        if error > (_AT_EXTREMES if is_extreme else tolerance):
            numbers = "very small or very large numbers" if is_extreme else "the same weights"
            lines = _parting_lines(first.program, second.program, x, ours, theirs)
            return NoMatch(f"on {numbers} they differ by {error:.1e}", lines=lines)
        worst = worst if is_extreme else max(worst, error)
    return Match(_places(first, second, partners), is_exact=worst <= TOLERANCE / _STEADY)


def _places(first: Units, second: Units, partners: Tensor) -> dict[int, Tensor]:
    """Turn a pairing of units into one of elements. Idle ones are paired in order, if both sides have as many."""
    numbers, start = [], 0
    for value in second.program.tensors:
        numbers.append(torch.arange(start, start + value.numel()).view(value.shape))
        start += value.numel()
    laid_out = _carried(numbers, second, first, partners.argsort(), idle=ABSENT)
    places = {number: index.contiguous() for number, index in enumerate(laid_out) if number not in first.fixed}
    if first.is_live is None or second.is_live is None:
        return places
    is_left = torch.ones(start, dtype=torch.bool)
    for index in (*places.values(), *(numbers[number] for number in second.fixed)):
        is_left[index[index >= 0]] = False
    left, gaps = is_left.nonzero().flatten(), [int((index < 0).sum()) for index in places.values()]
    if len(left) == sum(gaps):
        for index, share in zip(places.values(), left.split(gaps), strict=True):
            index[index < 0] = share
    return places


def _lines_of(search: Search) -> tuple[Location | None, Location | None]:
    first, second = search.sides
    return _parting_lines(first.program, second.program, *search.parted_at) if search.parted_at else (None, None)


def _parting_lines(
    first: Program, second: Program, x: Tensor, ours: Sequence[Tensor], theirs: Sequence[Tensor]
) -> tuple[Location | None, Location | None]:
    """Find in each core the first operator after which it computes nothing that the other does too."""
    own, other = _ranges(first, x, ours), _ranges(second, x, theirs)
    return _parting_line(first, own, other), _parting_line(second, other, own)


def _parting_line(program: Program, own: Mapping[Node, Tensor], other: Mapping[Node, Tensor]) -> Location | None:
    known = torch.stack(list(other.values()))
    shared = [node for node, span in own.items() if torch.isclose(known, span, rtol=NEARLY, atol=0).all(1).any()]
    sound = set(ancestors(node.output for node in shared))
    return next((program.lines[node] for node in own if node not in sound), None)


def _ranges(program: Program, x: Tensor, tensors: Sequence[Tensor]) -> dict[Node, Tensor]:
    """Return the least and the greatest number that each operator gives, which no layout changes."""
    nodes = [node for node in computing(program.nodes) if carries_numbers(node.output)]
    results = zip(nodes, program.values([node.output for node in nodes], x, tensors), strict=True)
    return {node: torch.stack(result.real.double().aminmax()) for node, result in results if result.numel()}
