"""Account for every tensor that a conversion does not simply copy."""

from collections.abc import Collection, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from vitspec.naming import folded
from vitspec.porting.role_kinds import is_gain, is_key_bias
from vitspec.porting.sides import POSITIONS, PREFIX, Side
from vitspec.porting.transfer import Transfer, computed_from
from vitspec.recovery.wording import role_in_words

Account = tuple[str, str]  # what was done, and the tensors that it was done to, in words; empty if there are none


def notes(a: Side, b: Side, moved: Transfer, told: Collection[str] = ()) -> Iterator[str]:
    """Yield a sentence for each way in which a transfer from A to B was more or less than a copy.

    `told` has the tensors of A that need no further word.
    """
    accounts = [
        *_filled(b, moved),
        *_dropped(a, moved),
        *_prefix_and_positions(a, b, moved),
        *_stored_otherwise(a, b, moved),
        *_without_counterpart(a, b, told),
    ]
    for what_was_done, tensors in accounts:
        if tensors:
            yield f"{what_was_done}: {tensors}."


def reasons(giver: Side, receiver: Side, roles: Sequence[str]) -> Iterator[str]:
    """Say why the receiver cannot take the giver's weights in these roles."""
    lacking = [role for role in roles if role not in receiver.roles]
    if lacking:
        names = _tensors_in_words(giver, lacking) or role_in_words(folded(lacking))
        yield f"{receiver.label} has no place for: {names}."
    stuck = [role for role in roles if role in receiver.roles]
    if stuck:
        yield (
            f"{receiver.label} cannot take {giver.label}'s values for: {role_in_words(folded(stuck))}. "
            f"In {receiver.label} they are absent, fixed, shared, computed or not saved."
        )


def _filled(b: Side, moved: Transfer) -> Iterator[Account]:
    gains = [role for role in moved.filled if is_gain(role, b.roles[role].shape)]
    biases = [role for role in moved.filled if role not in gains]
    yield "A lacks these biases, so they are zeros in B", _tensors_in_words(b, biases)
    yield "A lacks these gains, so they are ones in B", _tensors_in_words(b, gains)


def _dropped(a: Side, moved: Transfer) -> Iterator[Account]:
    key_biases = [role for role in moved.dropped if is_key_bias(role)]
    others = [role for role in moved.dropped if role not in key_biases]
    yield "B lacks these key biases, which the softmax cancels, so they are dropped", _tensors_in_words(a, key_biases)
    yield "B lacks these, which are all zeros or all ones in A, so they are dropped", _tensors_in_words(a, others)


def _prefix_and_positions(a: Side, b: Side, moved: Transfer) -> Iterator[Account]:
    table = _tensors_in_words(b, [POSITIONS])
    if moved.folded or (_is_sum(a, PREFIX) and not _is_sum(b, PREFIX)):
        yield "The prefix tokens and their positions are folded together, in", _tensors_in_words(b, [PREFIX]) or table
    elif _has_prefix_positions(b) and not _has_prefix_positions(a):
        yield "A gives its prefix tokens no positions, so their rows are zeros in", table


def _stored_otherwise(a: Side, b: Side, moved: Transfer) -> Iterator[Account]:
    """Account for the roles that both sides have, but that B holds in another form."""
    computed = []
    for role in a.roles:
        if role in b.roles and not computed_from(b, role):
            computed += sorted(computed_from(a, role) & a.trainable)
    yield "A computes from these, and B gets the result for images of this size", folded(computed)

    offset_gains = []
    for role, source in b.roles.items():
        if is_gain(role, source.shape) and source.pieces and source.fixed is not None:
            offset_gains.append(role)
    yield "B stores these gains as 1+g, so they are written less 1", _tensors_in_words(b, offset_gains)

    frozen = [name for name in moved.sources if name not in b.trainable]
    overwritten = [name for name in frozen if not moved.weights[name].equal(b.weights[name].double())]
    yield "B saves these but does not train them, and they now hold A's values", folded(overwritten)


def _without_counterpart(a: Side, b: Side, told: Collection[str]) -> Iterator[Account]:
    yield "Nothing in A corresponds to these, so they are as B's constructor left them", folded(_unused(b))
    left_behind = [name for name in _unused(a) if name not in told]
    yield "Nothing in B corresponds to these tensors of A, so they are left behind", folded(left_behind)


def _tensors_in_words(side: Side, roles: Iterable[str]) -> str:
    """Name the tensors that play these roles. One that plays others too is named as in "the key bias in qkv.bias"."""
    whole, partly = [], []
    for role in roles:
        short_role = " ".join(role.split(".")[-2:])
        for piece in side.roles[role].pieces:
            for name in sorted(piece.names):
                if piece.count < side.weights[name].numel():
                    partly.append(f"the {short_role} in {name}")
                else:
                    whole.append(name)
    return folded([*whole, *partly])


def _is_sum(side: Side, role: str) -> bool:
    """Tell whether several tensors add up to some element of a role."""
    return bool((side.roles[role].coverage() > 1).any())


def _has_prefix_positions(side: Side) -> bool:
    rows = side.roles[POSITIONS][: side.prefix_tokens]
    return bool(rows.pieces) or rows.fixed is not None


def _unused(side: Side) -> list[str]:
    """Name the saved tensors that have no role. If only a part of one has none, say how many values that is."""
    names = []
    for name, used in _used_elements(side).items():
        if used.all():
            continue
        if used.any():
            names.append(f"{int((~used).sum())} of the {len(used)} values of {name}")
        else:
            names.append(name)
    return names


def _used_elements(side: Side) -> dict[str, Tensor]:
    """Return a flat mask for each saved weight, which is true where an element plays some role."""
    masks = {}
    for name, tensor in side.weights.items():
        if name in side.saved and tensor.is_floating_point():  # tables of indices are no weights
            masks[name] = torch.zeros(tensor.numel(), dtype=torch.bool)
    for source in side.roles.values():
        for piece in source.pieces:
            for name in piece.names & masks.keys():
                if isinstance(piece.origin, str):
                    index = piece.index
                    taken = index if index.min() >= 0 else index[index >= 0]
                    masks[name][taken] = True
                else:  # a computation may read any element
                    masks[name][:] = True
    return masks
