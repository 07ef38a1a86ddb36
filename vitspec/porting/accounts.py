"""Account for every tensor that a conversion does not simply copy."""

from collections.abc import Collection, Iterable, Iterator, Sequence

import torch

from vitspec.naming import folded
from vitspec.porting.sides import POSITIONS, PREFIX, Side
from vitspec.porting.transfer import Transfer, computed_from, is_gain
from vitspec.recovery.wording import role_in_words


def notes(a: Side, b: Side, moved: Transfer, told: Collection[str] = ()) -> Iterator[str]:
    """`told` has the tensors of A that need no further word."""
    gains = [role for role, source in b.roles.items() if is_gain(role, source.shape)]
    offsets = [role for role in gains if b.roles[role].pieces and b.roles[role].fixed is not None]
    keys = [role for role in moved.dropped if role.endswith(".key.bias")]
    frozen = (name for name in moved.sources if name not in b.trainable)
    table = _tensors(b, [POSITIONS])
    prefix, padded = _tensors(b, [PREFIX]) or table, _places_prefix(b) and not _places_prefix(a)
    summed = moved.folded or (_is_sum(a, PREFIX) and not _is_sum(b, PREFIX))
    shared = (role for role in a.roles if role in b.roles and not computed_from(b, role))
    computed = (name for role in shared for name in sorted(computed_from(a, role) & a.trainable))
    accounts = {
        "A lacks these biases, so they are zeros in B": _tensors(b, (r for r in moved.filled if r not in gains)),
        "A lacks these gains, so they are ones in B": _tensors(b, (role for role in moved.filled if role in gains)),
        "B lacks these key biases, which the softmax cancels, so they are dropped": _tensors(a, keys),
        "B lacks these, which are all zeros or all ones in A, so they are dropped": _tensors(
            a, (role for role in moved.dropped if role not in keys)
        ),
        "The prefix tokens and their positions are folded together, in": prefix if summed else "",
        "A gives its prefix tokens no positions, so their rows are zeros in": table if padded and not summed else "",
        "A computes from these, and B gets the result for images of this size": folded(computed),
        "B stores these gains as 1+g, so they are written less 1": _tensors(b, offsets),
        "B saves these but does not train them, and they now hold A's values": folded(
            name for name in frozen if not moved.weights[name].equal(b.weights[name].double())
        ),
        "Nothing in A corresponds to these, so they are as B's constructor left them": folded(_unused(b)),
        "Nothing in B corresponds to these tensors of A, so they are left behind": folded(
            name for name in _unused(a) if name not in told
        ),
    }
    return (f"{account}: {names}." for account, names in accounts.items() if names)


def reasons(giver: Side, receiver: Side, roles: Sequence[str]) -> Iterator[str]:
    """Why the receiver cannot take the giver's weights in these roles."""
    if lacking := [role for role in roles if role not in receiver.roles]:
        yield f"{receiver.label} has no place for: {_tensors(giver, lacking) or role_in_words(folded(lacking))}."
    if stuck := [role for role in roles if role in receiver.roles]:
        yield (
            f"{receiver.label} cannot take {giver.label}'s values for: {role_in_words(folded(stuck))}. "
            f"In {receiver.label} they are absent, fixed, shared, computed or not saved."
        )


def _tensors(side: Side, roles: Iterable[str]) -> str:
    """A tensor that plays several roles is named with the one that is meant."""
    whole, partly = [], []
    for role in roles:
        for piece in side.roles[role].pieces:
            for name in sorted(piece.names):
                if piece.count < side.weights[name].numel():
                    partly.append(f"the {' '.join(role.split('.')[-2:])} in {name}")
                else:
                    whole.append(name)
    return folded([*whole, *partly])


def _is_sum(side: Side, role: str) -> bool:
    return bool((side.roles[role].coverage() > 1).any())


def _places_prefix(side: Side) -> bool:
    rows = side.roles[POSITIONS][: side.prefix_tokens]
    return bool(rows.pieces) or rows.fixed is not None


def _unused(side: Side) -> Iterator[str]:
    """The saved tensors that have no role, or of which a part has none. Tables of indices are no weights."""
    marks = {
        name: torch.zeros(tensor.numel(), dtype=torch.bool)
        for name, tensor in side.weights.items()
        if name in side.saved and tensor.is_floating_point()
    }
    for piece in (piece for source in side.roles.values() for piece in source.pieces):
        for name in piece.names & marks.keys():
            index = piece.index
            taken = index if index.min() >= 0 else index[index >= 0]
            marks[name][taken if isinstance(piece.origin, str) else slice(None)] = True
    for name, used in marks.items():
        if not used.all():
            yield f"{int((~used).sum())} of the {len(used)} values of {name}" if used.any() else name
