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
from vitspec.porting.rounding import FLOAT64_ROUNDING
from vitspec.porting.sides import POSITIONS, PREFIX, Mapped, Side
from vitspec.recovery.sources import leaves_of
from vitspec.reference.parts import AttentionSpec
from vitspec.tolerances import NEARLY
from vitspec.tracing.drawn_weights import Weights

_MOST_TERMS = 4  # for frames, rows, columns and the prefix


@dataclass(frozen=True, eq=False)
class Transfer:
    weights: Weights  # all of the receiver's tensors; those that were written are in float64
    sources: dict[str, set[str]]  # for each that was written, the giver's tensors that it comes from
    filled: tuple[str, ...]  # roles that the giver lacks, set so that they do nothing
    dropped: tuple[str, ...]  # roles that the receiver lacks, and that do nothing in the giver
    folded: bool  # the prefix tokens and their positions are divided otherwise than in the giver


def transfer(giver: Side, receiver: Side, writable: Collection[str]) -> Transfer:
    """As much as fits. `unmatched` says what did not."""
    writer = _Writer(giver, receiver, writable)
    for role in (role for role in receiver.roles if role in giver.roles):
        writer.copy_inputs(role)
    filled = []
    for role, source in receiver.roles.items():
        if role not in giver.roles and (idle := idle_value(role, source.shape)) is not None:
            writer.write(role, idle)
            filled.append(role)
        elif role in giver.roles and giver.roles[role].shape == source.shape and not writer.write_terms(role):
            writer.copy_whole_table(role)
            writer.write(role, giver.read(role))
    folded = _fold(giver, receiver, writer)
    dropped = tuple(role for role in giver.roles if role not in receiver.roles and is_idle(giver, role))
    return Transfer(writer.weights, writer.sources, tuple(filled), dropped, folded)


def downcast(moved: Transfer, giver: Side) -> Weights:
    """In the giver's precision, so that a copy keeps its bits. What half precision cannot hold gets float32."""
    usual, weights = usual_dtype(giver.weights.values()), dict(moved.weights)
    for name, origins in moved.sources.items():
        dtype = reduce(torch.promote_types, [giver.weights[origin].dtype for origin in origins] or [usual])
        if dtype.itemsize < 4 and not torch.equal(weights[name].to(dtype).double(), weights[name]):
            dtype = torch.float32
        weights[name] = weights[name].to(dtype)
    return weights


def errors_by_role(a: Mapped, b: Mapped) -> dict[str, float]:
    """How far B's weights are from A's, in each role where they are not equal and that can matter."""
    errors = {}
    for role in dict.fromkeys([*a.roles, *b.roles]):
        if is_idle_key_bias(a, role) and is_idle_key_bias(b, role):
            continue
        ours, theirs = effective(a, role, b), effective(b, role, a)
        if ours is None or theirs is None or ours.shape != theirs.shape:
            errors[role] = float("inf")
        elif not torch.equal(ours, theirs):
            errors[role] = _distance(theirs, ours, role)
    return errors


def unmatched(errors: Mapping[str, float]) -> list[str]:
    """The roles that differ by more than a rounding to float32."""
    return [role for role, error in errors.items() if error > NEARLY]


def is_exact_copy(a: Side, b: Side, errors: dict[str, float]) -> bool:
    """Whether not even a rounding to float32 sets the weights or the constants of the two apart."""
    return not (has_rounded_constants(a, b) or any(error > FLOAT64_ROUNDING for error in errors.values()))


def effective(side: Mapped, role: str, other: Mapped) -> Tensor | None:
    """A role's value as the forward pass meets it. Only the sum of a prefix token and its position counts."""
    if role not in side.roles:
        return idle_value(role, other.roles[role].shape)
    count = side.prefix_tokens
    if role == PREFIX:
        return side.read(PREFIX) + side.read(POSITIONS)[:count]
    return side.read(role)[count:] if role == POSITIONS else side.read(role)


def idle_value(role: str, shape: tuple[int, ...]) -> Tensor | None:
    """The bias, gain or LayerScale that is as good as none."""
    if is_gain(role, shape):
        return torch.ones(shape, dtype=torch.float64)
    return torch.zeros(shape, dtype=torch.float64) if role.endswith("bias") else None


def is_gain(role: str, shape: tuple[int, ...]) -> bool:
    return role.endswith(".weight") and (len(shape) == 1 or ".heads.norm." in role)


def is_idle(side: Mapped, role: str) -> bool:
    return is_idle_key_bias(side, role) or is_idle_value(role, side.read(role))


def is_idle_value(role: str, tensor: Tensor) -> bool:
    return (idle := idle_value(role, tensor.shape)) is not None and torch.equal(tensor, idle)


def computed_from(side: Side, role: str) -> set[str]:
    """The tensors that reach a role through more than copies, sums and plain factors."""
    return {name for piece in side.roles[role].pieces if not isinstance(piece.origin, str) for name in piece.names}


def _inputs(side: Side, role: str) -> list[str]:
    """The trainable tensors that a role is computed from, in the order of their use."""
    origins = (piece.origin for piece in side.roles[role].pieces if not isinstance(piece.origin, str))
    return list(dict.fromkeys(leaf.name for one in origins for leaf in leaves_of(one) if leaf.name in side.trainable))


class _Writer:
    def __init__(self, giver: Side, receiver: Side, writable: Collection[str]) -> None:
        self.giver, self.receiver, self.writable = giver, receiver, set(writable)
        self.weights = dict(receiver.weights)
        self.sources: dict[str, set[str]] = {}

    def write(self, role: str, wanted: Tensor) -> None:
        """Where several tensors add up to one element, the first takes it all."""
        source = self.receiver.roles[role]
        origins = self.giver.roles[role].names if role in self.giver.roles else set()
        free = [piece for piece in source.pieces if isinstance(piece.origin, str) and piece.origin in self.writable]
        for piece in (piece for piece in source.pieces if piece not in free):
            wanted = wanted - piece.read({name: self.weights[name].double() for name in piece.names})
        if source.fixed is not None:
            wanted = (wanted - source.fixed).nan_to_num(0.0)  # a mask is -inf on both sides
        for piece in free:
            index, flat = piece.index.expand(source.shape), self._own(str(piece.origin), origins).view(-1)
            share = wanted if piece.factor == 1 else wanted / piece.factor
            if index.min() >= 0:
                flat.put_(index, share.contiguous())
            else:
                flat[index[index >= 0]] = share[index >= 0]
            if piece is not free[-1]:
                wanted = wanted.masked_fill(index >= 0, 0)

    def write_terms(self, role: str) -> bool:
        """A table that is a sum of smaller ones, as for space and for time, can only be copied term by term."""
        source, given = self.receiver.roles[role], self.giver.roles[role]
        is_free = all(isinstance(piece.origin, str) and piece.origin in self.writable for piece in source.pieces)
        if not (role.endswith(".positions") and is_free and 1 < len(source.pieces) == len(given.pieces) <= _MOST_TERMS):
            return False
        for terms in permutations(given.pieces):
            for piece, term in zip(source.pieces, terms, strict=True):
                values = term.read({name: self.giver.weights[name].double() for name in term.names}) / piece.factor
                index = piece.index.expand(source.shape)
                self._own(str(piece.origin), term.names).view(-1)[index[index >= 0]] = values[index >= 0]
            if same(self.read(role), self.giver.read(role)):
                return True
        return False

    def copy_whole_table(self, role: str) -> None:
        """Offsets that a small grid never meets matter on a larger one. They follow those that are met, if they can."""
        pieces = [*self.giver.roles[role].pieces, *self.receiver.roles[role].pieces]
        if ".offset_" not in role or len(pieces) != 2 or self.receiver.roles[role].pieces != (pieces[1],):
            return
        (given, taken), name = pieces, pieces[1].origin
        if not (isinstance(given.origin, str) and isinstance(name, str) and name in self.writable):
            return
        table, met = self.giver.weights[given.origin], taken.index >= 0
        numbers = torch.arange(table.numel()).view(table.shape)
        for order in (numbers.permute(axes).flatten() for axes in permutations(range(table.ndim))):
            if len(order) == self.weights[name].numel() and torch.equal(order[taken.index[met]], given.index[met]):
                self._own(name, given.names).view(-1).copy_(table.flatten()[order] * (given.factor / taken.factor))
                return

    def read(self, role: str) -> Tensor:
        return self.receiver.read(role, self.weights)

    def copy_inputs(self, role: str) -> None:
        """A computation, such as the resampling of positions, has no inverse. The giver may make the same one."""
        origins, ours, theirs = self.giver.roles[role].names, _inputs(self.giver, role), _inputs(self.receiver, role)
        is_alike = [self.giver.weights[one].shape for one in ours] == [self.weights[one].shape for one in theirs]
        for name in sorted(computed_from(self.receiver, role) & self.writable & self.receiver.trainable):
            sized = [one for one in origins if self.giver.weights[one].numel() == self.weights[name].numel()]
            alike = [ours[theirs.index(name)]] if is_alike else sized
            if len(alike) == 1:
                self._own(name, origins).view(-1).copy_(self.giver.weights[alike[0]].flatten())
                self.writable.remove(name)

    def _own(self, name: str, origins: set[str]) -> Tensor:
        if name not in self.sources:
            self.weights[name] = self.weights[name].to(torch.float64, memory_format=torch.contiguous_format, copy=True)
        self.sources.setdefault(name, set()).update(origins)
        return self.weights[name]


def _fold(giver: Side, receiver: Side, writer: _Writer) -> bool:
    """Give the prefix tokens what the position table could not take, and the table what they could not."""
    count = giver.prefix_tokens
    if not count or any(giver.roles[role].shape != receiver.roles[role].shape for role in (PREFIX, POSITIONS)):
        return False
    tokens, table = giver.read(PREFIX), giver.read(POSITIONS)
    if torch.equal(writer.read(PREFIX), tokens) and torch.equal(writer.read(POSITIONS)[:count], table[:count]):
        return False
    total = tokens + table[:count]
    writer.write(PREFIX, total - writer.read(POSITIONS)[:count])
    writer.write(POSITIONS, torch.cat([total - writer.read(PREFIX), table[count:]]))
    return True


def is_idle_key_bias(side: Mapped, role: str) -> bool:
    if not role.endswith(".key.bias") or role.replace(".bias", ".weight") not in side.roles:
        return False
    branch = side.parts.branches.get(role.removesuffix(".key.bias"))
    return branch is not None and isinstance(branch.body, AttentionSpec) and branch.body.key_bias_is_idle


def _distance(actual: Tensor, expected: Tensor, role: str) -> float:
    if role.endswith("logit_bias"):  # only differences between keys count, and a mask is infinite
        return relative_error(actual.softmax(-1), expected.softmax(-1))
    return relative_error(actual, expected)
