"""Say what went wrong with each tensor of somebody's conversion."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vitspec.naming import dtype_name
from vitspec.numerics import relative_error, same
from vitspec.port_results import Mismatch
from vitspec.porting.host import Host
from vitspec.porting.rounding import HALVES
from vitspec.porting.sides import POSITIONS, PREFIX, Mapped
from vitspec.porting.transfer import effective
from vitspec.recovery.wording import role_in_words
from vitspec.tolerances import NEARLY

_PACKED = re.compile(r"\.(query|key|value|fc1|gate)\.(?=weight|bias)")  # roles that often share one tensor
_CHANCE = 5  # standard errors, within which a correlation or a change of spread is put down to chance


def mismatches(a: Mapped, b: Mapped, roles: Sequence[str]) -> Iterator[Mismatch]:
    """For roles in which the two differ. B is taken to be the copy."""
    constructed = _as_constructed(b)
    for role in roles:
        ours, theirs = effective(a, role, b), effective(b, role, a)
        if role not in b.roles or ours is None or theirs is None or ours.shape != theirs.shape:
            continue  # a difference of architecture, which is told as that
        if role == PREFIX and torch.equal(a.read(role), b.read(role)) and POSITIONS in roles:
            continue  # the table is at fault, and is named
        fresh = effective(constructed, role, a) if constructed else None
        if role == PREFIX and _same_prefix_positions(a, b):
            ours, theirs, fresh = a.read(role), b.read(role), constructed.read(role) if constructed else None
        suspect = _Suspect(a, b, role, ours, theirs, fresh, roles)
        tests: tuple[Callable[[], str | None], ...] = (
            suspect.rounded,
            suspect.transposed,
            suspect.misplaced,
            suspect.reordered,
            suspect.initial,
            suspect.rescaled,
        )
        problem = next(filter(None, (test() for test in tests)), f"differs by {relative_error(theirs, ours):.1e}")
        yield mismatch(a, b, role, problem)


def roundings(a: Mapped, b: Mapped, roles: Sequence[str]) -> Iterator[Mismatch]:
    """Only the tensors that are A's, but for a rounding to half precision."""
    for role in (role for role in roles if role in a.roles and role in b.roles):
        if problem := _Suspect(a, b, role, a.read(role), b.read(role), None, roles).rounded():
            yield mismatch(a, b, role, problem)


def mismatch(a: Mapped, b: Mapped, role: str, problem: str) -> Mismatch:
    return Mismatch(role_in_words(role), tuple(a.names(role)) if role in a.roles else (), tuple(b.names(role)), problem)


@dataclass(frozen=True, eq=False)
class _Suspect:
    a: Mapped
    b: Mapped
    role: str
    expected: Tensor
    found: Tensor
    fresh: Tensor | None  # as B's constructor makes it, if that is known
    wrong: Sequence[str]  # all the roles that differ

    def rounded(self) -> str | None:
        narrow = (dtype for dtype in HALVES if torch.equal(self.expected.to(dtype).double(), self.found))
        return next((f"is rounded to {dtype_name(dtype)}" for dtype in narrow), None)

    def transposed(self) -> str | None:
        expected, shape = self.expected, self.expected.shape
        if expected.ndim != 2:
            return None
        if shape[0] == shape[1]:
            return "is transposed" if _equal(self.found, expected.T) else None
        either = (expected.T.reshape(shape), expected.reshape(shape[::-1]).T)
        return "is reshaped where it should be transposed" if any(_equal(self.found, one) for one in either) else None

    def misplaced(self) -> str | None:
        if _is_constant(self.found):
            return None
        shape = self.b.roles[self.role].shape
        others = (role for role, source in self.a.roles.items() if role != self.role and source.shape == shape)
        # The likeliest come first, since reading a role copies it.
        for other in sorted(others, key=lambda role: role not in self.wrong):
            if _equal(self.found, self.a.read(other)):
                if other in self.b.roles and _equal(self.b.read(other), self.expected):
                    return f"is swapped with the {role_in_words(other)}"
                return f"holds A's {role_in_words(other)} ({', '.join(self.a.names(other))})"
        return None

    def reordered(self) -> str | None:
        if _same_values(self.found, self.expected):
            return "has the right values in another order"
        if self.role == POSITIONS and _same_values(self.b.read(POSITIONS), self.a.read(POSITIONS)):
            return "has the right values in another order"
        family = _PACKED.sub(".*.", self.role)
        packed = [role for role in self.b.roles if role in self.a.roles and _PACKED.sub(".*.", role) == family]
        joined = [torch.cat([side.read(role).flatten() for role in packed]) for side in (self.a, self.b) if packed]
        return "is packed in another order" if len(packed) > 1 and _same_values(*joined) else None

    def initial(self) -> str | None:
        found, fresh = self.found, self.fresh
        if not self.b.names(self.role):  # a constant in the code
            return None
        if fresh is not None and torch.equal(found, fresh):
            return "is left at its initial value"
        if _is_constant(found):
            return f"is all {float(found.flatten()[0]):g}, as if left at its initial value"
        chance = _CHANCE / math.sqrt(found.numel())
        if abs(_correlation(found, self.expected)) > min(chance, 0.9):
            return None
        if fresh is None or abs(float(found.std() - fresh.std())) < chance * float(fresh.std()):
            return "is unrelated to A's, as if left at a random initial value"
        return None

    def rescaled(self) -> str | None:
        expected, found = self.expected.flatten(), self.found.flatten()
        factor, shift = float(found @ expected / (expected @ expected)), float((found - expected).mean())
        if same(expected * factor, found, NEARLY):
            return f"is A's times {factor:.4g}"
        return f"is A's plus {shift:.4g}" if same(expected + shift, found, NEARLY) else None


def _as_constructed(side: Mapped) -> Mapped | None:
    if side.request.checkpoint is None or side.borrowed:
        return None
    return replace(side, weights=side.worker.call(Host.constructed))


def _same_prefix_positions(a: Mapped, b: Mapped) -> bool:
    count = a.prefix_tokens
    return torch.equal(a.read(POSITIONS)[:count], b.read(POSITIONS)[:count])


def _equal(found: Tensor, expected: Tensor) -> bool:
    """As it is, or after a rounding to half precision."""
    if found.shape != expected.shape:
        return False
    first = expected[(0,) * expected.ndim]
    likely = (dtype for dtype in (torch.float64, *HALVES) if first.to(dtype).double() == found[(0,) * found.ndim])
    return any(torch.equal(found, expected.to(dtype).double()) for dtype in likely)


def _same_values(first: Tensor, second: Tensor) -> bool:
    if first.numel() != second.numel() or first.max() != second.max() or first.min() != second.min():
        return False
    return torch.equal(first.flatten().sort().values, second.flatten().sort().values)


def _is_constant(tensor: Tensor) -> bool:
    return bool(tensor.min() == tensor.max())


def _correlation(first: Tensor, second: Tensor) -> float:
    return float(torch.corrcoef(torch.stack([first.flatten(), second.flatten()]))[0, 1].nan_to_num(0))
