"""Find the wrong tensor in a rewritten part: make the folds that one side has made on the other too, then compare."""

import re
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from vitspec.numerics import relative_error, same
from vitspec.port_results import Mismatch
from vitspec.porting.mismatches import mismatch, mismatches
from vitspec.porting.role_kinds import idle_value, is_idle_key_bias, is_idle_value, layer_of
from vitspec.porting.rounding import CHANCE, ROUNDED, half_of
from vitspec.porting.sides import Mapped
from vitspec.recovery.wording import role_in_words
from vitspec.reference.parts import AttentionSpec

TensorsByRole = dict[str, Tensor]

# By the end of a layer's path: the linear layers that read a norm, that read the values, or that a LayerScale follows.
_NORM_READERS: dict[str, tuple[str, ...]] = {
    "patch_embed.before": ("patch_embed.proj",),
    "attn_residual.norm": ("attn.query", "attn.key", "attn.value"),
    "attn.inner_norm": ("attn.proj",),
    "mlp_residual.norm": ("mlp.fc1", "mlp.gate"),
    "mlp.inner_norm": ("mlp.fc2",),
}
_VALUE_READERS: dict[str, tuple[str, ...]] = {"attn.value": ("attn.proj",)}
_SCALED_LAYERS: dict[str, tuple[str, ...]] = {"attn_residual.scale": ("attn.proj",), "mlp_residual.scale": ("mlp.fc2",)}
_READOUT_STEP = re.compile(r"(readouts\..*\.)(\d+)")  # the chain, and the number of the step

_NO_FOLD = 0.1  # two attention scales that are nearer than this are meant to be the same
_QUERY_SHARES = (1, 0, 0.5)  # an attention scale is folded into the queries, the keys, or both alike
_NEAR_A_FOLD = 1 / 8  # of the change of scale: loose, since it only has to tell those three apart


def wrong_tensors(a: Mapped, b: Mapped, roles: Sequence[str], unequal: Sequence[str]) -> Iterator[Mismatch]:
    """Name B's tensors in one part that are neither A's nor a right fold of A's.

    `roles` are those of the part, on either side. `unequal` has all roles in which the two differ as they stand.
    """
    folds = _Folds(a, b, roles, unequal)
    half = half_of([*a.tensors(roles), *b.tensors(roles)])
    forgiven = CHANCE * torch.finfo(half).eps if half else ROUNDED
    bad_copies = []
    for role in roles:
        if role not in folds.theirs:
            continue
        found = folds.theirs[role]
        expected = folds.ours.get(role, idle_value(role, found.shape))
        if expected is None or is_idle_key_bias(b, role):
            continue
        if role not in folds.into:
            if role in unequal and not (half and same(found, expected, forgiven)):
                bad_copies.append(role)
        elif role in b.roles and found.shape == expected.shape and not same(found, expected, forgiven):
            what = " and the ".join(folds.into[role])
            if role in unequal:
                yield mismatch(a, b, role, f"is off by {relative_error(found, expected):.1e} as a fold of the {what}")
            else:
                yield mismatch(a, b, role, f"is the same in both, with no fold of the {what}")
    if bad_copies:  # or B's initial weights would be fetched for nothing
        yield from mismatches(a, b, bad_copies)


class _Folds:
    """The tensors of one part on both sides, after each fold that either side has made.

    A *fold* moves a vector or a factor into the linear layer beside it, and leaves the function as it was. Say that B
    has folded the gain g and the bias c of a norm into the layer that reads it, and A has not:

        A:  W @ (g * x + c) + b
        B:  W' @ x + b'            which is right if W' = W * g and b' = b + W @ c

    As they stand, all four tensors differ, and that says nothing about which is wrong. So the same fold is made on A's
    tensors: `ours` gets W * g and b + W @ c, and g and c leave both `ours` and `theirs`. If B forgot W @ c, the bias is
    now the only role that differs, and `into` tells that the norm's bias belongs in it.

    These folds are known, and are made in this order, on whichever side has yet to make them:

    1. A norm's bias and gain go into the layers that read the norm.
    2. The value bias goes into the output projection's, since each row of attention weights sums to one.
    3. A LayerScale goes into the layer in front of it.
    4. The ratio of the two attention scales goes into A's queries or keys.
    """

    def __init__(self, a: Mapped, b: Mapped, roles: Sequence[str], unequal: Sequence[str]) -> None:
        self.ours = {role: a.read(role) for role in roles if role in a.roles}
        self.theirs = {role: b.read(role) for role in roles if role in b.roles}
        self.into: dict[str, list[str]] = {}  # for each role, in words, what has been folded into it
        self._unequal = unequal

        layers = list(dict.fromkeys(layer_of(role) for role in roles))
        for layer in layers:
            readers = _readers(layer, layers)
            self._fold_bias(layer, readers)  # first, since the bias meets the matrix without the gain
            self._fold_gain(layer, readers)
        for layer in layers:
            self._fold_bias(layer, _neighbours(layer, _VALUE_READERS))
        for layer in layers:
            for scaled in _neighbours(layer, _SCALED_LAYERS):
                self._fold_layer_scale(layer, scaled)
        for path in _attentions(layers):
            ours, theirs = _attention_at(a, path), _attention_at(b, path)
            if ours is not None and theirs is not None and theirs.scale:
                self._fold_attention_scale(path, ours.scale / theirs.scale)

    def _fold_bias(self, layer: str, readers: Sequence[str]) -> None:
        """Fold a layer's bias c into each reader's: b becomes b + W @ c."""
        role = f"{layer}.bias"
        taken = self._take_unfolded(role, [f"{reader}.bias" for reader in readers])
        if taken is None:
            return
        tensors, bias = taken
        for reader in readers:
            matrix = tensors.get(f"{reader}.weight")
            if matrix is not None and matrix.shape[1:] == bias.shape:
                target = f"{reader}.bias"
                tensors[target] = tensors.get(target, 0) + matrix @ bias
                self._note(target, role_in_words(role))

    def _fold_gain(self, layer: str, readers: Sequence[str]) -> None:
        """Fold a norm's gain into the columns of each reader's matrix."""
        role = f"{layer}.weight"
        targets = [f"{reader}.weight" for reader in readers]
        taken = self._take_unfolded(role, targets)
        if taken is None:
            return
        tensors, gain = taken
        for target in targets:
            if target in tensors and tensors[target].shape[1:] == gain.shape:
                tensors[target] = tensors[target] * gain
                self._note(target, role_in_words(role))

    def _fold_layer_scale(self, layer: str, scaled: str) -> None:
        """Fold a LayerScale into the rows of the matrix, and into the bias, of the layer whose result it scales."""
        role = f"{layer}.weight"
        targets = [f"{scaled}.weight", f"{scaled}.bias"]
        taken = self._take_unfolded(role, targets)
        if taken is None:
            return
        tensors, gain = taken
        for target in targets:
            if target in tensors:
                tensors[target] = (tensors[target].movedim(0, -1) * gain).movedim(-1, 0)
                self._note(target, role_in_words(role))

    def _fold_attention_scale(self, path: str, ratio: float) -> None:
        """Fold the ratio of A's scale to B's into A's queries, keys or both: whichever comes nearest to B's tensors."""
        if not (ratio > 0 and abs(ratio - 1) > _NO_FOLD):
            return
        tolerance = abs(ratio - 1) * _NEAR_A_FOLD

        def roles_that_agree(changed: TensorsByRole) -> int:
            count = 0
            for role, tensor in (self.ours | changed).items():
                if role in self.theirs and same(self.theirs[role], tensor, tolerance):
                    count += 1
            return count

        candidates = [self._scaled_queries_and_keys(path, ratio, share) for share in _QUERY_SHARES]
        best = max(candidates, key=roles_that_agree)
        self.ours |= best
        for role in best:
            self._note(role, "attention scale")

    def _scaled_queries_and_keys(self, path: str, ratio: float, query_share: int | float) -> TensorsByRole:
        """Return A's tensors that change if the queries take `ratio ** query_share`, and the keys take the rest."""
        changed = {}
        for name, power in (("query", query_share), ("key", 1 - query_share)):
            if not power:
                continue
            norm = f"{path}.after_{name}.heads.norm"
            layer = norm if f"{norm}.weight" in self.ours else f"{path}.{name}"  # a norm undoes a factor before it
            for role in (f"{layer}.weight", f"{layer}.bias"):
                if role in self.ours:
                    changed[role] = self.ours[role] * ratio**power
        return changed

    def _take_unfolded(self, role: str, targets: Sequence[str]) -> tuple[TensorsByRole, Tensor] | None:
        """If just one side has folded a vector into `targets`, return the other side's tensors and its vector.

        A side has folded the vector if it lacks the role, or if it has left ones or zeros there and a target differs.
        The role is then removed from both sides, since it is to be compared as a part of the targets. In any other
        case, change nothing and return None.
        """
        sides = (self.ours, self.theirs)
        holders = [tensors for tensors in sides if role in tensors and not is_idle_value(role, tensors[role])]
        if not targets or len(holders) != 1:
            return None
        vector = holders[0][role]
        is_in_both = role in self.ours and role in self.theirs
        a_target_differs = any(target in self._unequal for target in targets)
        if vector.ndim != 1 or (is_in_both and not a_target_differs):
            return None
        for tensors in sides:
            tensors.pop(role, None)
        return holders[0], vector

    def _note(self, target: str, what: str) -> None:
        self.into.setdefault(target, []).append(what)


def _neighbours(layer: str, table: dict[str, tuple[str, ...]]) -> list[str]:
    """Look a layer up by the end of its path, and return the whole paths of the layers that the table gives for it."""
    for end, others in table.items():
        if layer.endswith(end):
            return [layer.replace(end, other) for other in others]
    return []


def _readers(layer: str, layers: Sequence[str]) -> list[str]:
    """List the layers that read a norm's result. In a readout, that is the next of `layers` in the same chain."""
    step = _READOUT_STEP.fullmatch(layer)
    if step is None:
        return _neighbours(layer, _NORM_READERS)
    chain, number = step[1], int(step[2])
    later = []
    for other in layers:
        other_step = _READOUT_STEP.fullmatch(other)
        if other_step and other_step[1] == chain and int(other_step[2]) > number:
            later.append(int(other_step[2]))
    return [f"{chain}{min(later)}"] if later else []


def _attentions(layers: Sequence[str]) -> list[str]:
    """List the path of each attention whose queries are among the layers."""
    return [layer.removesuffix(".query") for layer in layers if layer.endswith("attn.query")]


def _attention_at(side: Mapped, path: str) -> AttentionSpec | None:
    branch = side.parts.branches.get(path)
    if branch is not None and isinstance(branch.body, AttentionSpec):
        return branch.body
    return None
