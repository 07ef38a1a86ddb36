"""The stages at which one part hands the stream to the next, and the part that a role or a difference lies in."""

import re
from collections.abc import Iterable, Sequence

from vitspec.port_results import Place
from vitspec.porting.sides import Mapped
from vitspec.recovery.facts import site_of

PATCHES, TOKENS = "patches", "tokens"
_IN_A_BLOCK = {"input": "before", "attended": "attn", "output": "mlp"}  # each stage, and the part that ends there
_BLOCK = re.compile(r"((?:class_blocks\.)?blocks\.\d+)\.([a-z]+)")


def boundaries(stages: Iterable[str]) -> list[str]:
    """The embedding counts as one part, since a bias of the patches can as well be in the positions."""
    return [name for name in stages if name != PATCHES and ".maps" not in name]


def stages_of(path: str, known: Sequence[str]) -> list[str]:
    """The boundaries of `known` at which a change at this path of the reference may first show."""
    if block := _BLOCK.match(path):
        inside = [name for stage in _IN_A_BLOCK if (name := f"{block[1]}.{stage}") in known]
        own = [name for name in inside if _IN_A_BLOCK[name.rpartition(".")[2]] == block[2]]
        return own or (inside[:1] if block[2] == "before" else inside)
    if readout := re.match(r"readouts\.(\d+)", path):
        return [name for name in known if name == f"outputs.{readout[1]}"]
    if path.startswith(("input_norm", "class_blocks")):
        return [name for name in known if name.startswith("class_blocks." if "class" in path else "blocks.")][:1]
    return [name for name in known if name == TOKENS and path not in ("depth", "blocks", "readouts")]


def adds_to_stream(stage: str) -> bool:
    return stage.endswith((".attended", ".output"))


def place_of(stage: str, a: Mapped, b: Mapped) -> Place:
    """The part that ends at a stage, with its line in each model."""
    block, _, last = stage.rpartition(".")
    if block == "outputs":
        name, shown_by = f"readouts.{last}", f"readouts.{last}.0"
    elif block:
        name = f"{block}.{_IN_A_BLOCK[last]}"
        shown_by = {"input": f"{name}.0", "attended": f"{name}.query", "output": f"{name}.fc1"}[last]
    else:
        name = shown_by = "patch_embed" if stage == PATCHES else "token_embed"
    return Place(name, site_of(shown_by, a.sites), site_of(shown_by, b.sites))
