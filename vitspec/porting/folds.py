"""Find the wrong tensor in a rewritten part: make the folds that one side has made on the other too, then compare."""

import re
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from vitspec.numerics import relative_error, same
from vitspec.port_results import Mismatch
from vitspec.porting.mismatches import mismatch, mismatches
from vitspec.porting.rounding import CHANCE, ROUNDED, half_of
from vitspec.porting.sides import Mapped
from vitspec.porting.transfer import idle_value, is_idle_key_bias, is_idle_value
from vitspec.recovery.wording import role_in_words
from vitspec.reference.parts import AttentionSpec

Tensors = dict[str, Tensor]  # by role

# By the end of a layer's path: the linear layers that read it, and the one whose result it scales.
_READERS = {
    "patch_embed.before": ("patch_embed.proj",),
    "attn_residual.norm": ("attn.query", "attn.key", "attn.value"),
    "attn.inner_norm": ("attn.proj",),
    "mlp_residual.norm": ("mlp.fc1", "mlp.gate"),
    "mlp.inner_norm": ("mlp.fc2",),
}
_SCALED = {"attn_residual.scale": "attn.proj", "mlp_residual.scale": "mlp.fc2"}
_NO_FOLD = 0.1  # two attention scales that are nearer than this are meant to be the same
_STEP = re.compile(r"(readouts\..*\.)(\d+)")


def wrong_tensors(a: Mapped, b: Mapped, roles: Sequence[str], unequal: Sequence[str]) -> Iterator[Mismatch]:
    """`roles` are those of one part, on either side. `unequal` has all in which the two differ as they stand."""
    folds = _Folds(a, b, roles, unequal)
    half = half_of([*a.tensors(roles), *b.tensors(roles)])
    forgiven = CHANCE * torch.finfo(half).eps if half else ROUNDED
    plain = []
    for role in (role for role in roles if role in folds.theirs):
        found = folds.theirs[role]
        expected = folds.ours.get(role, idle_value(role, found.shape))
        if expected is None or is_idle_key_bias(b, role):
            continue
        if role not in folds.into:
            plain += [role] * (role in unequal and not (half and same(found, expected, forgiven)))
        elif role in b.roles and found.shape == expected.shape and not same(found, expected, forgiven):
            what = " and the ".join(folds.into[role])
            problem = f"is off by {relative_error(found, expected):.1e} as a fold of the {what}"
            yield mismatch(
                a, b, role, problem if role in unequal else f"is the same in both, with no fold of the {what}"
            )
    if plain:  # or B's initial weights would be fetched for nothing
        yield from mismatches(a, b, plain)


class _Folds:
    """The tensors of one part on both sides, after each fold that either side has made."""

    def __init__(self, a: Mapped, b: Mapped, roles: Sequence[str], unequal: Sequence[str]) -> None:
        self.ours, self.theirs = ({role: side.read(role) for role in roles if role in side.roles} for side in (a, b))
        self.unequal = unequal
        self.into: dict[str, list[str]] = {}  # for each role, in words, what has been folded into it
        layers = list(dict.fromkeys(role.rpartition(".")[0] for role in roles))
        for layer in layers:
            for kind in ("bias", "weight"):  # in this order, since the bias meets the matrix without the gain
                self._forwards(f"{layer}.{kind}", _readers(layer, layers))
        for layer in (layer for layer in layers if layer.endswith("attn.value")):
            self._forwards(f"{layer}.bias", [layer.replace("attn.value", "attn.proj")])
        for layer, end in ((layer, end) for layer in layers for end in _SCALED if layer.endswith(end)):
            self._backwards(f"{layer}.weight", layer.replace(end, _SCALED[end]))
        for path in (layer.removesuffix(".query") for layer in layers if layer.endswith("attn.query")):
            first, second = (getattr(side.parts.branches.get(path), "body", None) for side in (a, b))
            if isinstance(first, AttentionSpec) and isinstance(second, AttentionSpec) and second.scale:
                self._scale(path, first.scale / second.scale)

    def _forwards(self, role: str, readers: Sequence[str]) -> None:
        kind = role.rpartition(".")[2]
        tensors, vector = self._taken(role, [f"{reader}.{kind}" for reader in readers])
        for reader in readers:
            matrix = tensors.get(f"{reader}.weight")
            if matrix is not None and matrix.shape[1:] == vector.shape:
                before = tensors.get(f"{reader}.bias", 0)
                tensors[f"{reader}.{kind}"] = matrix * vector if kind == "weight" else before + matrix @ vector
                self.into.setdefault(f"{reader}.{kind}", []).append(role_in_words(role))

    def _backwards(self, role: str, layer: str) -> None:
        targets = [f"{layer}.weight", f"{layer}.bias"]
        tensors, gain = self._taken(role, targets)
        for target in (target for target in targets if target in tensors):
            tensors[target] = (tensors[target].movedim(0, -1) * gain).movedim(-1, 0)
            self.into.setdefault(target, []).append(role_in_words(role))

    def _scale(self, path: str, ratio: float) -> None:
        """Into the queries, the keys or both, or into their norms: whichever comes nearest."""

        def scaled(share: float) -> Tensors:
            found: Tensors = {}
            for name, power in (("query", share), ("key", 1 - share)):
                norm = f"{path}.after_{name}.heads.norm"
                layer = norm if f"{norm}.weight" in self.ours else f"{path}.{name}"
                roles = (role for role in (f"{layer}.weight", f"{layer}.bias") if role in self.ours and power)
                found |= {role: self.ours[role] * ratio**power for role in roles}
            return found

        def agreeing(tensors: Tensors) -> int:
            both = (self.ours | tensors).items()
            return sum(same(self.theirs[role], one, abs(ratio - 1) / 8) for role, one in both if role in self.theirs)

        if ratio > 0 and abs(ratio - 1) > _NO_FOLD:
            self.ours |= (best := max(map(scaled, (1, 0, 0.5)), key=agreeing))
            for role in best:
                self.into.setdefault(role, []).append("attention scale")

    def _taken(self, role: str, targets: Sequence[str]) -> tuple[Tensors, Tensor]:
        """The side that has yet to fold this vector, which is taken from both. Neither side, if it is no fold.

        It is one if the other side lacks the vector, or has left it as ones or zeros and has changed a target.
        """
        sides = self.ours, self.theirs
        holders = [one for one in sides if role in one and not is_idle_value(role, one[role])]
        is_folded = any(role not in one for one in sides) or any(target in self.unequal for target in targets)
        if not (targets and len(holders) == 1 and holders[0][role].ndim == 1 and is_folded):
            return {}, torch.empty(0)
        vector = holders[0][role]
        for tensors in sides:
            tensors.pop(role, None)
        return holders[0], vector


def _readers(layer: str, layers: Sequence[str]) -> list[str]:
    if step := _STEP.fullmatch(layer):
        later = (one for other in layers if (one := _STEP.fullmatch(other)) and one[1] == step[1])
        return [one[0] for one in sorted(later, key=lambda one: int(one[2])) if int(one[2]) > int(step[2])][:1]
    return [layer.replace(end, reader) for end in _READERS if layer.endswith(end) for reader in _READERS[end]]
