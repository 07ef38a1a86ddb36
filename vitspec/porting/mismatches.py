"""Say what went wrong with each tensor of somebody's conversion."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vitspec.naming import dtype_name
from vitspec.numerics import relative_error, same
from vitspec.port_results import Mismatch
from vitspec.porting.host import Host
from vitspec.porting.role_kinds import packing_group
from vitspec.porting.rounding import HALVES
from vitspec.porting.sides import POSITIONS, PREFIX, Mapped
from vitspec.porting.transfer import effective_value
from vitspec.recovery.wording import role_in_words
from vitspec.tolerances import NEARLY

_STANDARD_ERRORS = 5  # within which a correlation or a change of spread is put down to chance
_SURELY_RELATED = 0.9  # a correlation that counts even in a tensor so small that chance could explain any


def mismatches(a: Mapped, b: Mapped, roles: Sequence[str]) -> Iterator[Mismatch]:
    """Say what is wrong with B's tensor in each of the roles in which the two differ. B is taken to be the copy."""
    constructed = _as_constructed(b)
    for role in roles:
        ours = effective_value(a, role, b)
        theirs = effective_value(b, role, a)
        if role not in b.roles or ours is None or theirs is None or ours.shape != theirs.shape:
            continue  # a difference of architecture, which is told as that
        if role == PREFIX and torch.equal(a.read(role), b.read(role)) and POSITIONS in roles:
            continue  # the table is at fault, and is named
        if role == PREFIX and _have_same_prefix_positions(a, b):  # the tokens are at fault, so look at them alone
            ours, theirs = a.read(role), b.read(role)
            initial = constructed.read(role) if constructed else None
        else:
            initial = effective_value(constructed, role, a) if constructed else None
        wrong = _WrongTensor(a, b, role, expected=ours, found=theirs, initial=initial, unequal=roles)
        yield mismatch(a, b, role, wrong.diagnosis())


def roundings(a: Mapped, b: Mapped, roles: Sequence[str]) -> Iterator[Mismatch]:
    """Name those of B's tensors in these roles that are A's, but for a rounding to half precision."""
    for role in roles:
        if role in a.roles and role in b.roles:
            problem = _rounding(b.read(role), a.read(role))
            if problem:
                yield mismatch(a, b, role, problem)


def mismatch(a: Mapped, b: Mapped, role: str, problem: str) -> Mismatch:
    """Record a problem with one of B's roles, under the names that its tensors have in each model."""
    in_a = a.names(role) if role in a.roles else []
    return Mismatch(role_in_words(role), tuple(in_a), tuple(b.names(role)), problem)


@dataclass(frozen=True, eq=False)
class _WrongTensor:
    """A role in which B's value is not A's. Each private method looks for one slip, and words it if it is there."""

    a: Mapped
    b: Mapped
    role: str
    expected: Tensor  # A's value
    found: Tensor  # B's value
    initial: Tensor | None  # as B's constructor makes it, if that is known
    unequal: Sequence[str]  # all the roles that differ

    def diagnosis(self) -> str:
        """Return the first slip that explains B's value, as in "is transposed", or else the size of the error."""
        return (
            _rounding(self.found, self.expected)
            or self._transposed()
            or self._misplaced()
            or self._reordered()
            or self._never_loaded()
            or self._rescaled()
            or f"differs by {relative_error(self.found, self.expected):.1e}"
        )

    def _transposed(self) -> str | None:
        if self.expected.ndim != 2:
            return None
        rows, columns = self.expected.shape
        if rows == columns:
            return "is transposed" if _is_copy(self.found, self.expected.T) else None
        for reshaped in (self.expected.T.reshape(rows, columns), self.expected.reshape(columns, rows).T):
            if _is_copy(self.found, reshaped):
                return "is reshaped where it should be transposed"
        return None

    def _misplaced(self) -> str | None:
        """Look for another role of A whose value B has here."""
        if _is_constant(self.found):
            return None
        shape = self.b.roles[self.role].shape
        others = [role for role, source in self.a.roles.items() if role != self.role and source.shape == shape]
        others.sort(key=lambda role: role not in self.unequal)  # the likeliest first, since reading a role copies it
        for other in others:
            if _is_copy(self.found, self.a.read(other)):
                if other in self.b.roles and _is_copy(self.b.read(other), self.expected):
                    return f"is swapped with the {role_in_words(other)}"
                return f"holds A's {role_in_words(other)} ({', '.join(self.a.names(other))})"
        return None

    def _reordered(self) -> str | None:
        """Look for A's values in another order: within the role, or among the roles that may share its tensor."""
        if _have_same_values(self.found, self.expected):
            return "has the right values in another order"
        # `found` lacks the rows of the prefix tokens, which may have moved too.
        if self.role == POSITIONS and _have_same_values(self.b.read(POSITIONS), self.a.read(POSITIONS)):
            return "has the right values in another order"
        group = packing_group(self.role)
        packed = [role for role in self.b.roles if role in self.a.roles and packing_group(role) == group]
        if len(packed) > 1 and _have_same_values(_concatenated(self.a, packed), _concatenated(self.b, packed)):
            return "is packed in another order"
        return None

    def _never_loaded(self) -> str | None:
        """Look for the value that B's constructor gives, or for one that could be another draw of it."""
        found, initial = self.found, self.initial
        if not self.b.names(self.role):  # a constant in the code
            return None
        if initial is not None and torch.equal(found, initial):
            return "is left at its initial value"
        if _is_constant(found):
            return f"is all {float(found.flatten()[0]):g}, as if left at its initial value"
        chance = _STANDARD_ERRORS / math.sqrt(found.numel())
        if abs(_correlation(found, self.expected)) > min(chance, _SURELY_RELATED):
            return None
        if initial is None or abs(float(found.std() - initial.std())) < chance * float(initial.std()):
            return "is unrelated to A's, as if left at a random initial value"
        return None

    def _rescaled(self) -> str | None:
        """Look for one factor, or one added constant, that turns A's value into B's."""
        expected, found = self.expected.flatten(), self.found.flatten()
        factor = float(found @ expected / (expected @ expected))
        if same(expected * factor, found, NEARLY):
            return f"is A's times {factor:.4g}"
        shift = float((found - expected).mean())
        if same(expected + shift, found, NEARLY):
            return f"is A's plus {shift:.4g}"
        return None


def _rounding(found: Tensor, expected: Tensor) -> str | None:
    """Name the half precision to which `expected` was rounded, if that is all that sets `found` apart from it."""
    for dtype in HALVES:
        if torch.equal(expected.to(dtype).double(), found):
            return f"is rounded to {dtype_name(dtype)}"
    return None


def _as_constructed(side: Mapped) -> Mapped | None:
    """Return the side with the weights that it had before its checkpoint was loaded, if it loaded one."""
    if side.request.checkpoint is None or side.borrowed:
        return None
    return replace(side, weights=side.worker.call(Host.constructed))


def _have_same_prefix_positions(a: Mapped, b: Mapped) -> bool:
    count = a.prefix_tokens
    return torch.equal(a.read(POSITIONS)[:count], b.read(POSITIONS)[:count])


def _is_copy(found: Tensor, expected: Tensor) -> bool:
    """Tell whether `found` equals `expected`, as that is or after a rounding to half precision."""
    if found.shape != expected.shape:
        return False
    first = (0,) * expected.ndim
    for dtype in (torch.float64, *HALVES):
        is_likely = expected[first].to(dtype).double() == found[first]  # one element mostly saves casting them all
        if is_likely and torch.equal(found, expected.to(dtype).double()):
            return True
    return False


def _have_same_values(first: Tensor, second: Tensor) -> bool:
    """Tell whether two tensors hold the same values in any order."""
    if first.numel() != second.numel() or first.max() != second.max() or first.min() != second.min():
        return False
    return torch.equal(first.flatten().sort().values, second.flatten().sort().values)


def _concatenated(side: Mapped, roles: Sequence[str]) -> Tensor:
    return torch.cat([side.read(role).flatten() for role in roles])


def _is_constant(tensor: Tensor) -> bool:
    return bool(tensor.min() == tensor.max())


def _correlation(first: Tensor, second: Tensor) -> float:
    return float(torch.corrcoef(torch.stack([first.flatten(), second.flatten()]))[0, 1].nan_to_num(0))
