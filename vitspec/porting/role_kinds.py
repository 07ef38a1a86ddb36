"""What the name of a role says about its tensor, and which values leave a role without effect.

A *role* is the name that a tensor has in the reference, such as "blocks.0.attn.key.bias". A role is *idle* if the
model would compute the same without it, as with a bias of zeros or a gain of ones.
"""

import re

import torch
from torch import Tensor

from vitspec.porting.sides import Mapped
from vitspec.reference.parts import AttentionSpec

_KEY_BIAS = ".key.bias"
_PACKED = re.compile(r"\.(query|key|value|fc1|gate)\.(?=weight|bias)")


def layer_of(role: str) -> str:
    """Return the path of the layer that holds a role: "blocks.0.mlp.fc1" for "blocks.0.mlp.fc1.bias"."""
    return role.rpartition(".")[0]


def is_bias(name: str) -> bool:
    """Tell whether a role, or a field of a spec, stands for a bias of any kind."""
    return name.endswith("bias")


def is_gain(role: str, shape: tuple[int, ...]) -> bool:
    """Tell whether a role multiplies element by element, as a norm's weight or a LayerScale does."""
    return role.endswith(".weight") and (len(shape) == 1 or ".heads.norm." in role)


def is_key_bias(role: str) -> bool:
    return role.endswith(_KEY_BIAS)


def is_position_table(role: str) -> bool:
    """Tell whether a role has a row for every token, in the embedding or in front of a later block."""
    return role.endswith(".positions")


def is_logit_bias(role: str) -> bool:
    """Tell whether a role is added to the attention logits, with an element for each query and key."""
    return role.endswith("logit_bias")


def is_offset_table(role: str) -> bool:
    """Tell whether a role is looked up by the offset between a query's place and a key's."""
    return ".offset_" in role


def is_rotary(role: str) -> bool:
    return ".rotary." in role


def is_rotary_table(role: str) -> bool:
    """Tell whether a role holds the cosines or the sines by which queries and keys are turned."""
    return role.endswith((".rotary.cos", ".rotary.sin"))


def rotary_path(role: str) -> str:
    """Return the path under which a diff tells of the rotation that a rotary table belongs to."""
    attention = role.partition(".after_")[0]
    return f"{attention}.rotary"


def is_sized_by_grid(role: str) -> bool:
    """Tell whether a role of an attention grows with the grid of patches."""
    return is_rotary(role) or is_logit_bias(role) or is_offset_table(role)


def packing_group(role: str) -> str:
    """Return a key that is common to the roles that often share a tensor, such as an attention's three biases."""
    return _PACKED.sub(".*.", role)


def idle_value(role: str, shape: tuple[int, ...]) -> Tensor | None:
    """Return ones for a gain and zeros for a bias. Return None for any other role, since no value makes that idle."""
    if is_gain(role, shape):
        return torch.ones(shape, dtype=torch.float64)
    if is_bias(role):
        return torch.zeros(shape, dtype=torch.float64)
    return None


def is_idle_value(role: str, tensor: Tensor) -> bool:
    idle = idle_value(role, tensor.shape)
    return idle is not None and torch.equal(tensor, idle)


def is_idle_key_bias(side: Mapped, role: str) -> bool:
    """Tell whether a role is a key bias that the softmax cancels, whatever its value. The side need not have it."""
    if not is_key_bias(role) or f"{layer_of(role)}.weight" not in side.roles:
        return False
    branch = side.parts.branches.get(role.removesuffix(_KEY_BIAS))
    return branch is not None and isinstance(branch.body, AttentionSpec) and branch.body.key_bias_is_idle


def is_idle(side: Mapped, role: str) -> bool:
    """Tell whether a side, with the weights that it holds, would compute the same without one of its roles."""
    return is_idle_key_bias(side, role) or is_idle_value(role, side.read(role))
