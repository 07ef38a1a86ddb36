"""The inverse of a weight map: put one model's weights, role by role, into another model's tensors."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import reduce
from itertools import permutations

import torch
from torch import Tensor

from vitspec.checkpoints.loading import usual_dtype
from vitspec.numerics import relative_error, same
from vitspec.porting.differences import has_rounded_constants
from vitspec.porting.role_kinds import (
    idle_value,
    is_idle,
    is_idle_key_bias,
    is_logit_bias,
    is_offset_table,
    is_position_table,
)
from vitspec.porting.rounding import FLOAT64_ROUNDING
from vitspec.porting.sides import POSITIONS, PREFIX, Mapped, Side
from vitspec.recovery.sources import Piece, leaves_of
from vitspec.tolerances import NEARLY
from vitspec.tracing.drawn_weights import Weights

_MOST_TERMS = 4  # of a position table: for frames, rows, columns and the prefix


@dataclass(frozen=True, eq=False)
class Transfer:
    """The receiver's tensors after a transfer, with a record of all that was more than a copy."""

    weights: Weights  # all of the receiver's tensors; those that were written are in float64
    sources: dict[str, set[str]]  # for each that was written, the giver's tensors that it comes from
    filled: tuple[str, ...]  # roles that the giver lacks, set so that they do nothing
    dropped: tuple[str, ...]  # roles that the receiver lacks, and that do nothing in the giver
    folded: bool  # the prefix tokens and their positions are divided otherwise than in the giver


def transfer(giver: Side, receiver: Side, writable: Collection[str]) -> Transfer:
    """Return the receiver's tensors, with those named in `writable` set so that each role has the giver's value.

    Recovery has found, for each role, index tensors that say which elements of a model's own tensors play it. A role
    is read through the giver's indices, and written through the receiver's. With a width of 2:

        role                  the giver reads       the receiver is written at
        attn.query.bias       q.bias[0, 1]          qkv.bias[0, 1]
        attn.key.bias         (it has none)         qkv.bias[2, 3], with zeros
        attn.value.bias       v.bias[0, 1]          qkv.bias[4, 5]

    There are three passes:

    1. Where the receiver computes a role, as by resampling a table, the inputs of that computation are copied.
    2. Each role is written. A bias or a gain that the giver lacks gets zeros or ones.
    3. If the prefix tokens or their positions could not take the giver's values, their sum is divided anew.

    Neither side is changed. A role that does not fit, since it has another shape or is fixed, shared or not writable,
    raises nothing and ends with a wrong value. So check the result with `errors_by_role` and `unmatched`.
    """
    writer = _RoleWriter(giver, receiver, writable)
    for role in receiver.roles:
        if role in giver.roles:
            writer.copy_inputs(role)

    filled = []
    for role, source in receiver.roles.items():
        if role not in giver.roles:
            idle = idle_value(role, source.shape)
            if idle is not None:
                writer.write(role, idle)
                filled.append(role)
        elif giver.roles[role].shape == source.shape:
            writer.copy(role)

    folded = _divide_prefix_sum(giver, receiver, writer)
    dropped = [role for role in giver.roles if role not in receiver.roles and is_idle(giver, role)]
    return Transfer(writer.weights, writer.sources, tuple(filled), tuple(dropped), folded)


def downcast(moved: Transfer, giver: Side) -> Weights:
    """Cast each written tensor to the precision of the giver's tensors that it comes from, so a copy keeps its bits.

    A tensor that half precision cannot hold, such as a sum of two, gets float32.
    """
    usual = usual_dtype(giver.weights.values())
    weights = dict(moved.weights)
    for name, origins in moved.sources.items():
        dtypes = [giver.weights[origin].dtype for origin in origins]
        dtype = reduce(torch.promote_types, dtypes) if dtypes else usual
        if dtype.itemsize < 4 and not torch.equal(weights[name].to(dtype).double(), weights[name]):
            dtype = torch.float32
        weights[name] = weights[name].to(dtype)
    return weights


def errors_by_role(a: Mapped, b: Mapped) -> dict[str, float]:
    """Measure how far B's weights are from A's, in each role where they are not equal and that can matter.

    The error is infinite if the shapes differ, or if one side lacks a role that has no idle value.
    """
    errors = {}
    for role in dict.fromkeys([*a.roles, *b.roles]):
        if is_idle_key_bias(a, role) and is_idle_key_bias(b, role):
            continue
        ours = effective_value(a, role, b)
        theirs = effective_value(b, role, a)
        if ours is None or theirs is None or ours.shape != theirs.shape:
            errors[role] = float("inf")
        elif not torch.equal(ours, theirs):
            errors[role] = _distance(theirs, ours, role)
    return errors


def unmatched(errors: Mapping[str, float]) -> list[str]:
    """List the roles that differ by more than a rounding to float32."""
    return [role for role, error in errors.items() if error > NEARLY]


def is_exact_copy(a: Side, b: Side, errors: dict[str, float]) -> bool:
    """Tell whether not even a rounding to float32 sets the weights or the constants of two models apart."""
    if has_rounded_constants(a, b):
        return False
    return not any(error > FLOAT64_ROUNDING for error in errors.values())


def effective_value(side: Mapped, role: str, other: Mapped) -> Tensor | None:
    """Return a role's value as the forward pass meets it, or its idle value if only the `other` side has the role.

    Only the sum of a prefix token and its position counts. So the prefix tokens come with their rows of the position
    table added, and the table comes without those rows.
    """
    if role not in side.roles:
        return idle_value(role, other.roles[role].shape)
    if role == PREFIX:
        return side.read(PREFIX) + side.read(POSITIONS)[: side.prefix_tokens]
    if role == POSITIONS:
        return side.read(POSITIONS)[side.prefix_tokens :]
    return side.read(role)


def computed_from(side: Side, role: str) -> set[str]:
    """Name the tensors that reach a role through more than copies, sums and plain factors."""
    names: set[str] = set()
    for piece in side.roles[role].pieces:
        if not isinstance(piece.origin, str):
            names |= piece.names
    return names


class _RoleWriter:
    """Writes values into the roles of the receiver. Each of its tensors is copied before it is first written to."""

    def __init__(self, giver: Side, receiver: Side, writable: Collection[str]) -> None:
        self.giver = giver
        self.receiver = receiver
        self.writable = set(writable)
        self.weights = dict(receiver.weights)
        self.sources: dict[str, set[str]] = {}

    def read(self, role: str) -> Tensor:
        """Return the value that a role of the receiver has so far."""
        return self.receiver.read(role, self.weights)

    def copy(self, role: str) -> None:
        """Give a role the giver's value, which has the same shape."""
        if is_position_table(role) and self._copy_terms(role):
            return
        if is_offset_table(role):
            self._copy_whole_table(role)
        self.write(role, self.giver.read(role))

    def write(self, role: str, wanted: Tensor) -> None:
        """Set the receiver's writable tensors so that a role reads as `wanted`.

        A role is a sum of pieces, each a factor times indexed elements, and of a fixed part. What cannot be written is
        subtracted first: a gain that is stored as 1 + g gets g = wanted - 1. Where several writable pieces add up to
        one element, the first takes it all and the others get zero.
        """
        source = self.receiver.roles[role]
        origins = self.giver.roles[role].names if role in self.giver.roles else set()
        free = []
        for piece in source.pieces:
            if self._is_writable(piece):
                free.append(piece)
            else:
                wanted = wanted - _read_in_float64(piece, self.weights)
        if source.fixed is not None:
            wanted = (wanted - source.fixed).nan_to_num(0.0)  # a mask is -inf on both sides

        for piece in free:
            index = piece.index.expand(source.shape)  # negative where the piece adds nothing
            elements = self._elements_to_write(str(piece.origin), origins)
            share = wanted if piece.factor == 1 else wanted / piece.factor
            if index.min() >= 0:
                elements.put_(index, share.contiguous())
            else:
                elements[index[index >= 0]] = share[index >= 0]
            if piece is not free[-1]:
                wanted = wanted.masked_fill(index >= 0, 0)

    def copy_inputs(self, role: str) -> None:
        """Copy the tensors that the receiver computes a role from, and keep them from being written again.

        A computation, such as the resampling of positions, has no inverse. But the giver may make the same one. Inputs
        are paired in the order of their use if all their shapes agree, and else by their number of elements.
        """
        origins = self.giver.roles[role].names
        given = _trainable_inputs(self.giver, role)
        taken = _trainable_inputs(self.receiver, role)
        given_shapes = [self.giver.weights[name].shape for name in given]
        taken_shapes = [self.weights[name].shape for name in taken]
        for name in sorted(computed_from(self.receiver, role) & self.writable & self.receiver.trainable):
            if given_shapes == taken_shapes:
                partners = [given[taken.index(name)]]
            else:
                size = self.weights[name].numel()
                partners = [origin for origin in origins if self.giver.weights[origin].numel() == size]
            if len(partners) == 1:
                self._elements_to_write(name, origins).copy_(self.giver.weights[partners[0]].flatten())
                self.writable.remove(name)

    def _copy_terms(self, role: str) -> bool:
        """Copy a table that is a sum of smaller ones, as for space and for time, and tell whether that worked.

        No one term could hold the sum. Which of the giver's terms is which is unknown, so each order is tried.
        """
        source, given = self.receiver.roles[role], self.giver.roles[role]
        if not 1 < len(source.pieces) == len(given.pieces) <= _MOST_TERMS:
            return False
        if not all(self._is_writable(piece) for piece in source.pieces):
            return False
        for terms in permutations(given.pieces):
            for piece, term in zip(source.pieces, terms, strict=True):
                values = _read_in_float64(term, self.giver.weights) / piece.factor
                index = piece.index.expand(source.shape)
                elements = self._elements_to_write(str(piece.origin), term.names)
                elements[index[index >= 0]] = values[index >= 0]
            if same(self.read(role), self.giver.read(role)):
                return True
        return False

    def _copy_whole_table(self, role: str) -> None:
        """Copy a table of offsets with the entries that this grid never meets, since they matter on a larger one.

        That works if the receiver's table is the giver's with its axes in some order. The entries that are met tell
        which order it is.
        """
        given_pieces, taken_pieces = self.giver.roles[role].pieces, self.receiver.roles[role].pieces
        if len(given_pieces) != 1 or len(taken_pieces) != 1:
            return
        given, taken = given_pieces[0], taken_pieces[0]
        if not (isinstance(given.origin, str) and self._is_writable(taken)):
            return
        name = str(taken.origin)
        table = self.giver.weights[given.origin]
        if table.numel() != self.weights[name].numel():
            return
        met = taken.index >= 0
        numbers = torch.arange(table.numel()).view(table.shape)
        for axes in permutations(range(table.ndim)):
            order = numbers.permute(axes).flatten()
            if torch.equal(order[taken.index[met]], given.index[met]):
                values = table.flatten()[order] * (given.factor / taken.factor)
                self._elements_to_write(name, given.names).copy_(values)
                return

    def _is_writable(self, piece: Piece) -> bool:
        return isinstance(piece.origin, str) and piece.origin in self.writable

    def _elements_to_write(self, name: str, origins: set[str]) -> Tensor:
        """Return a flat float64 view of the writer's own copy of a tensor, and note where its values come from."""
        if name not in self.sources:
            self.weights[name] = self.weights[name].to(torch.float64, memory_format=torch.contiguous_format, copy=True)
            self.sources[name] = set()
        self.sources[name].update(origins)
        return self.weights[name].view(-1)


def _divide_prefix_sum(giver: Side, receiver: Side, writer: _RoleWriter) -> bool:
    """Give the prefix tokens what the position table could not take, and the table what they could not.

    If the receiver's table has no row for the class token, say, that token gets the giver's token plus its position.
    Return whether there was anything to move.
    """
    count = giver.prefix_tokens
    if not count:
        return False
    if any(giver.roles[role].shape != receiver.roles[role].shape for role in (PREFIX, POSITIONS)):
        return False
    tokens, table = giver.read(PREFIX), giver.read(POSITIONS)
    if torch.equal(writer.read(PREFIX), tokens) and torch.equal(writer.read(POSITIONS)[:count], table[:count]):
        return False
    total = tokens + table[:count]
    writer.write(PREFIX, total - writer.read(POSITIONS)[:count])
    writer.write(POSITIONS, torch.cat([total - writer.read(PREFIX), table[count:]]))
    return True


def _trainable_inputs(side: Side, role: str) -> list[str]:
    """Name the trainable tensors that a role is computed from, in the order of their use."""
    names: list[str] = []
    for piece in side.roles[role].pieces:
        if isinstance(piece.origin, str):
            continue
        for leaf in leaves_of(piece.origin):
            if leaf.name in side.trainable and leaf.name not in names:
                names.append(leaf.name)
    return names


def _read_in_float64(piece: Piece, weights: Weights) -> Tensor:
    return piece.read({name: weights[name].double() for name in piece.names})


def _distance(actual: Tensor, expected: Tensor, role: str) -> float:
    if is_logit_bias(role):  # only differences between keys count, and a mask is infinite
        return relative_error(actual.softmax(-1), expected.softmax(-1))
    return relative_error(actual, expected)
