"""The small constants that keep a division or a root away from zero, which a model may choose by its dtype.

`nn.RMSNorm` takes `torch.finfo(x.dtype).eps`, and some norms take 1e-5 in float32 and 1e-3 in any other dtype. The
model is the one that runs in its own dtype, so a run in any other is given the epsilons of that one.
"""

import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from traceback import walk_stack
from typing import Any, NamedTuple

from vitspec.locations import lines_in
from vitspec.torch_private import Operator, argument_names, base_name

LARGEST = 1e-2  # bfloat16's own eps is 0.0078


class Epsilon(NamedTuple):
    file: str
    line: int
    operator: str
    value: float


OwnEpsilons = Mapping[Epsilon, float]  # what the model takes in its own dtype, for each that it takes in another


def epsilon_in(op: Operator, args: Sequence[Any]) -> Epsilon | None:
    """Return the epsilon that a running operator is given, with the user's line, or None if it is given none."""
    place = _place(op)
    if place is None or place >= len(args) or type(args[place]) is not float or not 0 < args[place] <= LARGEST:
        return None
    for frame, number in walk_stack(sys._getframe()):
        lines = lines_in(frame, number)
        if lines:
            code, line = lines[-1]
            return Epsilon(code.co_filename, line, base_name(op), args[place])
    return None


def with_own_epsilon(op: Operator, args: Any, own: OwnEpsilons) -> Any:
    """Return an operator's arguments with the model's own epsilon in place of one that was chosen by the dtype."""
    epsilon = epsilon_in(op, args) if own else None
    if epsilon is None or epsilon not in own:
        return args
    changed = list(args)
    changed[_place(op) or 0] = own[epsilon]
    return tuple(changed)


def paired(others: Sequence[Epsilon], own: Sequence[Epsilon]) -> dict[Epsilon, float]:
    """Pair the epsilons of two calls that differ only in dtype, line by line, and return those that differ."""
    own_values = defaultdict(list)
    for epsilon in own:
        own_values[epsilon[:3]].append(epsilon.value)
    by_line = defaultdict(list)
    for epsilon in others:
        by_line[epsilon[:3]].append(epsilon)
    pairs: dict[Epsilon, float] = {}
    for line, epsilons in by_line.items():
        if len(epsilons) == len(own_values[line]):
            pairs.update(zip(epsilons, own_values[line], strict=True))
    return {epsilon: value for epsilon, value in pairs.items() if value != epsilon.value}


@cache
def _place(op: Operator) -> int | None:
    """Return the position at which an operator may take an epsilon."""
    if base_name(op) in ("add", "clamp", "clamp_min"):
        return 1
    names = argument_names(op)
    return names.index("eps") if "eps" in names else None
