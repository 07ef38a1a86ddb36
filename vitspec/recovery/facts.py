"""A model's parts as flat facts, such as `"blocks.0.attn.heads": 3`, and the line behind each.

The facts are what a lock and a JSON report hold, so their keys are a stored format.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import MISSING, is_dataclass
from typing import Any, TypeVar

from vitspec.reference import parts as specs
from vitspec.reference.architecture import Architecture, stored_fields
from vitspec.reference.part_list import PartList
from vitspec.results import Facts, Location, size_in_words

Entry = TypeVar("Entry")
Pairs = Iterator[tuple[str, Any]]

# Format 1 writes these fields at their defaults too. Any other is left out there, so that it changes no model's facts.
_ALWAYS_WRITTEN = """
    gain bias unbiased eps_outside pixel_affine norm_before norm_after query_bias key_bias value_bias query_norm
    key_norm rotary relative_bias masked inner_norm projection projection_bias gated first_bias gate_bias second_bias
    placement layer_scale skip_weight branch_weight query_projection skips
""".split()  # noqa: SIM905
_DIGITS = 6  # finer differences come from constants made in float32
_TOLD_IN_WORDS = (specs.ActivationSpec, specs.PoolSpec, specs.CoreSpec)  # each is one fact, not one for each field
# Where a module of the reference is not named as the field that describes it.
_MODULES = {
    "norm_before": "before",
    "norm_after": "after",
    "query_norm": "after_query.heads.norm",
    "key_norm": "after_key.heads.norm",
    "layer_scale": "scale",
}
# The parts whose lines show a fact best, where that is not the part that holds it.
_SHOWN_BY = {
    "query_bias": "query",
    "key_bias": "key",
    "value_bias": "value",
    "projection_bias": "proj",
    "projection": "proj",
    "first_bias": "fc1",
    "second_bias": "fc2",
    "gate_bias": "gate",
    "image_size": "patch_embed",
    "depth": "blocks.0.attn_residual",
}


def facts_of(parts: PartList) -> Facts:
    """List the facts of the parts that were read.

    A whole model also has its sizes, and its first block's `norm_eps` and `activation` again, for a quick look.
    """
    return {**_summary(parts), **_collected(parts, _facts)}


def default_facts(parts: PartList) -> Facts:
    """Say what each key of these parts stands for in a lock that lacks it."""
    return _collected(parts, _defaults)


def site_of(key: str, sites: Mapping[str, Location]) -> Location | None:
    """Find the line behind a fact or a role: that of the most specific part that it belongs to."""
    for field, module in _MODULES.items():
        key = key.replace(field, module)
    while key not in sites and "." in key:
        key = key.rpartition(".")[0]
    return sites.get(key)


def line_behind(path: str, sites: Mapping[str, Location]) -> Location | None:
    """Find the line to show where two models differ in a fact, which one of them may lack."""
    if path == "input_norm":
        return sites.get(path) or sites.get("token_embed")
    part, dot, name = path.rpartition(".")
    return site_of(f"{part}{dot}{_SHOWN_BY.get(name, name)}", sites)


def renumbered(table: Mapping[str, Entry], order: Sequence[int]) -> dict[str, Entry]:
    """Rename the keys of roles or lines, once the steps of the main readout are taken in this order."""

    def moved(step: re.Match[str]) -> str:
        number = int(step[1])
        return f"readouts.0.{order.index(number)}" if number in order else step[0]

    return {re.sub(r"^readouts\.0\.(\d+)", moved, name): entry for name, entry in table.items()}


def stored_specs(parts: PartList) -> list[tuple[str, object]]:
    """List what was read, each with the path under which its fields are stored.

    A whole model is one entry. The parts of any other have the keys that they would have in a whole one.
    """
    if parts.is_whole:
        return [("", Architecture.of(parts))]
    found: list[tuple[str, object]] = []
    for part in parts:
        if isinstance(part.spec, specs.BranchSpec | specs.ParallelSpec):
            found += [(path, branch.body) for path, branch in part.branches.items()]
            found += [(f"{path}_residual", branch.residual) for path, branch in part.branches.items()]
        elif isinstance(part.spec, specs.ChainSpec):
            found.append((part.path, part.spec.steps))
        elif isinstance(part.spec, specs.PatchEmbedSpec | specs.TokenSpec):
            found.append(("", part.spec))
        elif part.spec:
            found.append((part.path, part.spec))
    return found


def _collected(parts: PartList, pairs_of: Callable[[str, Any], Pairs]) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    for path, item in stored_specs(parts):
        facts.update(pairs_of(path, item))
    return facts


def _summary(parts: PartList) -> Facts:
    if not parts.is_whole:
        return {}
    summary: dict[str, Any] = {"depth": len(parts.blocks)}
    for block in parts.blocks:
        if isinstance(block.mlp, specs.MlpSpec):
            summary.setdefault("activation", block.mlp.activation.name)
    for spec in (parts.blocks[0].attn_residual.norm, *specs.walk(parts.blocks)):
        if isinstance(spec, specs.NormSpec):
            summary.setdefault("norm_eps", spec.eps)
    return summary


def _facts(path: str, item: Any) -> Pairs:
    """Flatten a spec, a tuple of specs or a plain value that lies at `path`."""
    if isinstance(item, _TOLD_IN_WORDS):
        yield path, item.words()
    elif is_dataclass(item):
        for field in stored_fields(item):
            key = field.key or field.name
            if key in _ALWAYS_WRITTEN or field.value != field.default:
                yield from _facts(_joined(path, key), field.value)
    elif isinstance(item, tuple) and item and isinstance(item[0], int):
        yield path, size_in_words(item)
    elif isinstance(item, tuple):
        for number, step in enumerate(item):
            step_path = _joined(path, number)
            if isinstance(step, specs.PartSpec) and step.step:
                yield f"{step_path}.step", step.step
            yield from _facts(f"{step_path}.is" if isinstance(step, _TOLD_IN_WORDS) else step_path, step)
    elif isinstance(item, float):
        yield path, float(f"{item:.{_DIGITS}g}")
    else:
        yield path, "none" if item is None else item


def _defaults(path: str, item: Any) -> Pairs:
    """Flatten the default of each field of a spec, and of the specs that it holds."""
    if isinstance(item, tuple):
        for number, step in enumerate(item):
            yield from _defaults(_joined(path, number), step)
    elif is_dataclass(item) and not isinstance(item, _TOLD_IN_WORDS):
        for field in stored_fields(item):
            key = _joined(path, field.key or field.name)
            if field.default is not MISSING:
                yield from _facts(key, field.default)
            yield from _defaults(key, field.value)


def _joined(path: str, name: object) -> str:
    return f"{path}.{name}".lstrip(".")
