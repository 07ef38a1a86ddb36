"""Find which weights of one function play the parts of another's, by numbers alone.

Each weight has a *colour*, and at first all have the same. Weights of one colour get the same random value, on both
sides. However they are packed, two equal functions then give the same result, and weights in the same role get the same
gradient. So the gradients split the colours: queries from values, say.

What stays together is symmetric, as the heads are. Then one weight on each side gets a new colour, which picks a head,
and the gradients tell who else belongs to it. The search ends when pairing the weights of each colour in their stored
order gives equal functions, or when no choice is left.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from itertools import count, islice, permutations, product

import torch
from torch import Tensor

from vitspec.measuring.core_units import Units
from vitspec.numerics import largest, noise, same

Colours = Tensor  # [2, units]: for each side, the number of each unit's colour

_AGREEING = 1e-6  # results this near count as equal during the search. The proof that follows is stricter
_NOISE_FLOOR = 1e-4  # of the precision, times the largest gradient of all: below it a gradient is only rounding
_PATIENCE = 3  # draws in which a colour may wake, as an expert does that some token chooses
_MOST_PAIRINGS = 24
_MOST_TIES = 3  # that are broken one after the other
_MOST_TRIES = 4  # of one group's units, as the partner of a unit


class Ending(Enum):
    """How a search ends if it finds no pairing."""

    NONE_EXISTS = auto()
    UNDECIDED = auto()


@dataclass(frozen=True, eq=False)
class _State:
    """Colours that the gradients split no further."""

    colours: Colours
    is_heard: Tensor  # for each colour, whether its gradient is more than rounding


class _Spent(Exception):
    """The budget is used up."""


class Search:
    def __init__(self, first: Units, second: Units, precision: float, budget: int) -> None:
        """Gradients that differ by less than `precision` are equal. `budget` counts the runs of each function."""
        self.sides, self.precision, self.runs_left = (first, second), precision, budget
        self.parted_at: tuple[Tensor, list[Tensor], list[Tensor]] | None = None  # an input and weights that showed it
        self._seeds = count(1)
        self._has_leapt = self._has_guessed = False

    def run(self) -> Tensor | Ending:
        """Return, for each unit of the first side, its partner on the second."""
        try:
            found = self._explore(may_leap=True)
            if found is None and self._has_leapt:
                found = self._explore(may_leap=False)
        except _Spent:
            return Ending.UNDECIDED
        if found is not None:
            return found
        return Ending.UNDECIDED if self._has_guessed else Ending.NONE_EXISTS

    def _explore(self, may_leap: bool) -> Tensor | None:
        start = torch.stack([side.is_row.long() for side in self.sides]).unique(return_inverse=True)[1]
        if self._agree(_all_apart(start)):
            return _partners(start)
        for root in self._starts(start):
            found = self._below(root, may_leap)
            if found is not None:
                return found
        return None

    def _below(self, root: _State, may_leap: bool) -> Tensor | None:
        """Search depth first. Each entry of the stack yields the states that may follow one state."""
        stack, had_guessed, has_turned_back = [iter([root])], self._has_guessed, False
        while stack:
            state = next(stack[-1], None)
            if state is None:
                # The cause may lie in weights that the search has not come to, and no other choice would mend it.
                if not has_turned_back and self._has_a_colour_without_partners(root):
                    self._has_guessed = had_guessed
                    return None
                has_turned_back = True
                stack.pop()
            elif self._agree(_all_apart(state.colours)):
                return _partners(state.colours)
            else:
                stack.append(self._choices(state, may_leap))
        return None

    def _has_a_colour_without_partners(self, state: _State) -> bool:
        heard = ((state.colours[0].bincount() > 1) & state.is_heard).nonzero().flatten().tolist()
        return any(next(self._with_one_apart(state.colours, colour), None) is None for colour in heard)

    def _starts(self, colours: Colours) -> Iterator[_State]:
        """Yield the first states. Equal values may make a tie, as in a top-k, which each side breaks in its own way.

        Such ties are broken first, by telling a few units apart. Unless those are symmetric, a dead end proves nothing.
        """
        self._has_guessed = False
        root = self._refined(colours)
        if not (self._is_tied(root.colours) if root else self._has_guessed):
            yield from filter(None, [root])
            return
        pending, is_ever_untied = [(root.colours if root else colours, 1)], False
        while pending:
            tied, depth = pending.pop(0)
            for chosen in self._tie_breakers(tied):
                self.parted_at, tried = None, _apart(tied, chosen)
                state = self._refined(tried, is_evidence=False)
                if not self._is_tied(state.colours if state else tried):
                    is_ever_untied, is_sure = True, depth == 1 and self._is_symmetric(tried, chosen)
                    self._has_guessed = not is_sure
                    yield from filter(None, [state])
                    if is_sure:
                        return
                elif depth < _MOST_TIES and not is_ever_untied:
                    pending.append((state.colours if state else tried, depth + 1))
        self._has_guessed = True
        yield from filter(None, [root])

    def _choices(self, state: _State, may_leap: bool) -> Iterator[_State]:
        """Yield each way to go on that the numbers do not refute at once."""
        sizes = state.colours[0].bincount()
        is_open = sizes > 1
        silent = (is_open & ~state.is_heard).nonzero().flatten().tolist()
        for colour in silent:
            pairings = self._group_pairings(state.colours, colour)
            if pairings:
                yield from filter(None, map(self._refined, pairings))
                return
        if not is_open.any():
            return
        has_heard = len(silent) < int(is_open.sum())
        colour = int((sizes * is_open * (state.is_heard | (not has_heard))).argmax())
        self._has_guessed |= not has_heard
        if has_heard and (may_leap or not silent):
            whole = self._refined(_apart(state.colours, state.colours == colour), is_evidence=False)
            if whole:
                self._has_leapt |= bool(((whole.colours[0].bincount() > 1) & ~whole.is_heard).any())
                yield whole
                return
        yield from self._with_one_apart(state.colours, colour)

    def _with_one_apart(self, colours: Colours, colour: int) -> Iterator[_State]:
        """Pair the first unit of a colour with one of the other side's.

        Units that also take the same way through their function are symmetric, so one of each group stands for it.
        """
        ours, theirs = ((row == colour).nonzero().flatten() for row in colours)

        def paired_with(partner: int) -> _State | None:
            changed = colours.clone()
            changed[0, ours[0]] = changed[1, partner] = int(colours.max()) + 1
            return self._refined(changed)

        first = paired_with(int(theirs[0]))
        if first:
            yield first
        groups = self.sides[1].groups[theirs]
        for group in groups.unique().tolist():
            if first and group == groups[0]:
                continue
            members = theirs[groups == group]
            spread = members[torch.linspace(0, len(members) - 1, _MOST_TRIES).long().unique()]
            others = [partner for partner in spread.tolist() if partner != theirs[0]]
            yield from islice(filter(None, map(paired_with, others)), 1)

    def _group_pairings(self, colours: Colours, colour: int) -> list[Colours]:
        """Split a colour that gets no gradient by the ways that its units take, in each order that the sizes allow.

        Queries and keys that are equal may lie at a point where nothing moves the result.
        """
        ours, theirs = (_grouped(self.sides[side].groups, colours[side] == colour) for side in (0, 1))
        sizes = [len(members) for members in ours]
        if len(ours) < 2 or sizes != [len(members) for members in theirs] or len(ours) > _MOST_TRIES + 2:
            return []
        pairings = []
        for order in permutations(theirs):
            if sizes == [len(members) for members in order]:
                changed = colours.clone()
                for number, (own, other) in enumerate(islice(zip(ours, order, strict=True), 1, None), 1):
                    changed[0, own] = changed[1, other] = int(colours.max()) + number
                pairings.append(changed)
        return pairings if len(pairings) <= _MOST_PAIRINGS else []

    def _tie_breakers(self, colours: Colours) -> Iterator[Tensor]:
        """Mark a small group of units on each side, such as the rows of a router."""
        candidates: dict[tuple[tuple[int, ...], ...], None] = {}
        for colour in (colours[0].bincount() > 1).nonzero().flatten().tolist():
            pairs = [[(row == colour).nonzero().flatten() for row in colours]]
            for numbers in ([side.groups for side in self.sides], [side.tensor_numbers for side in self.sides]):
                groups = [_grouped(own, row == colour) for own, row in zip(numbers, colours, strict=True)]
                pairs += [[own, other] for own, other in product(*groups) if 1 < len(own) == len(other)]
            candidates |= {(tuple(own.tolist()), tuple(other.tolist())): None for own, other in pairs}
        for own, other in sorted(candidates, key=lambda pair: len(pair[0]))[:_MOST_TRIES]:
            chosen = torch.zeros(colours.shape, dtype=torch.bool)
            chosen[0, own] = chosen[1, other] = True
            yield chosen

    def _is_symmetric(self, colours: Colours, is_chosen: Tensor) -> bool:
        """Tell whether neither side minds in which order the chosen units get their colours."""
        seed, shuffled = next(self._seeds), colours.clone()
        order = noise((int(is_chosen[0].sum()),), seed).argsort()
        for row, own in zip(shuffled, is_chosen, strict=True):
            row[own.nonzero().flatten()[order]] = row[own][order.roll(1)]
        return all(map(same, self._results(colours, seed), self._results(shuffled, seed), [_AGREEING] * 2))

    def _refined(self, colours: Colours, is_evidence: bool = True) -> _State | None:
        """Split the colours by their gradients until none splits. Return None if the two sides then disagree.

        With `is_evidence`, the search takes that for a proof, so it must not come of a tie.
        """
        is_heard, calm = torch.zeros(colours.shape, dtype=torch.bool), 0
        while True:
            seed = next(self._seeds)
            x, weights = self._drawn(colours, seed)
            results, gradients = zip(*map(Units.run, self.sides, (x, x), weights, (seed, seed)), strict=True)
            marks = torch.stack(gradients)
            floor = self.precision * _NOISE_FLOOR * largest(marks)
            is_finite = bool(marks.isfinite().all())
            split = _split(colours, marks, self.precision, floor) if is_finite else None
            do_results_differ = not same(results[1], results[0], _AGREEING)
            if split is None or do_results_differ:
                if is_evidence and not self._has_guessed:
                    self._has_guessed = not is_finite or self._is_tied(colours, seed, do_results_differ)
                if self.parted_at is None:
                    self.parted_at = x, weights[0], weights[1]
                return None
            is_heard |= marks.abs() > floor
            sizes = split[0].bincount()
            heard = torch.zeros(len(sizes), dtype=torch.bool).index_fill(0, split[is_heard], True)
            calm = calm + 1 if split.max() == colours.max() else 0
            colours = split
            if sizes.max() == 1 or calm >= (_PATIENCE if ((sizes > 1) & ~heard).any() else 1):
                return _State(colours, heard)

    def _is_tied(self, colours: Colours, seed: int = 0, in_results: bool = False) -> bool:
        """Tell whether a side jumps when its weights move by a few roundings, so that it may differ for no reason."""
        seed = seed or next(self._seeds)
        x, weights = self._drawn(colours, seed)
        for side, own in zip(self.sides, weights, strict=True):
            (result, marks), (nudged, moved) = side.run(x, own, seed), side.run(x, side.nudged(own), seed)
            if not (same(nudged, result, _AGREEING) and (in_results or same(moved, marks, self.precision))):
                return True
        return False

    def _agree(self, colours: Colours) -> bool:
        ours, theirs = self._results(colours, next(self._seeds))
        return same(theirs, ours, _AGREEING)

    def _results(self, colours: Colours, seed: int) -> list[Tensor]:
        x, weights = self._drawn(colours, seed)
        with torch.no_grad():
            return [side.program(x, own) for side, own in zip(self.sides, weights, strict=True)]

    def _drawn(self, colours: Colours, seed: int) -> tuple[Tensor, list[list[Tensor]]]:
        """Draw an input, and for each side the tensors that give its units the values of their colours."""
        self.runs_left -= 1
        if self.runs_left < 0:
            raise _Spent
        sizes = colours[0].bincount()
        usual = torch.stack([side.magnitudes for side in self.sides])
        magnitudes = torch.full(sizes.shape, math.inf, dtype=torch.float64)
        magnitudes.scatter_reduce_(0, colours.flatten(), usual.flatten(), "amin")
        # Equal numbers add up faster than random ones, which would saturate whatever follows.
        magnitudes = magnitudes.minimum(sizes.double().rsqrt())
        is_positive = torch.zeros(sizes.shape, dtype=torch.bool)
        is_positive[colours[torch.stack([side.is_positive for side in self.sides])]] = True
        values = noise(sizes.shape, seed)
        values = magnitudes * torch.where(is_positive, 0.5 + values.sigmoid(), values.sign() * 0.3 + values)

        row_colours = colours[0, self.sides[0].is_row].unique()
        shape = self.sides[0].program.reads.shape
        rows = noise((len(row_colours), shape[1]), seed + 1).mul_(0.5 / math.sqrt(shape[1]))
        rows = torch.where(is_positive[row_colours, None], rows.abs(), rows)
        weights = []
        for side, own in zip(self.sides, colours, strict=True):
            own_rows = rows[torch.searchsorted(row_colours, own[side.is_row])]
            weights.append(side.tensors(own_rows, values[own[~side.is_row]]))
        return noise(shape, seed + 2), weights


def _grouped(numbers: Tensor, is_chosen: Tensor) -> list[Tensor]:
    """List the chosen units of one side by their `numbers`, the smallest group first."""
    units = is_chosen.nonzero().flatten()
    return sorted((units[numbers[units] == number] for number in numbers[units].unique()), key=len)


def _split(colours: Colours, marks: Tensor, precision: float, floor: float) -> Colours | None:
    """Split each colour where its sorted marks leave a gap. Return None unless both sides split alike."""
    old, marks = colours.flatten(), marks.flatten()
    scales = torch.zeros(int(old.max()) + 1, dtype=torch.float64).scatter_reduce_(0, old, marks.abs(), "amax")
    order = marks.argsort()
    order = order[old[order].argsort(stable=True)]
    is_gap = marks[order].diff() > precision * scales[old[order[1:]]] + floor
    begins = torch.cat([torch.tensor([False]), is_gap | (old[order].diff() != 0)])
    split = torch.empty_like(old).index_put_((order,), begins.cumsum(0)).view_as(colours)
    ours, theirs = (row.bincount(minlength=int(split.max()) + 1) for row in split)
    return split if torch.equal(ours, theirs) else None


def _apart(colours: Colours, is_chosen: Tensor) -> Colours:
    """Give each chosen unit a colour of its own, in the order in which its side has them."""
    fresh = int(colours.max()) + is_chosen.cumsum(1)
    return torch.where(is_chosen, fresh, colours).unique(return_inverse=True)[1]


def _all_apart(colours: Colours) -> Colours:
    """Give every unit a colour of its own. Within a colour, the two sides are paired in order."""
    return colours.argsort(dim=1, stable=True).argsort(dim=1)


def _partners(colours: Colours) -> Tensor:
    ours, theirs = colours.argsort(dim=1, stable=True)
    return torch.empty_like(ours).index_put_((ours,), theirs)
