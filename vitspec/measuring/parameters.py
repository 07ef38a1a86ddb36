"""The closed formulas for parameters and FLOPs, and the model's own count of the first."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import combinations

import torch
from torch import Tensor

from vitspec.implementations.running.unset import Unset
from vitspec.measuring.case import ModelCase
from vitspec.recovery.facts import site_of
from vitspec.recovery.sources import Source
from vitspec.recovery.views import UNMOVED, noise, same
from vitspec.reference.parts import ParallelSpec
from vitspec.results import Location
from vitspec.tracing.graph import Node, ancestors, parting_line
from vitspec.tracing.products import flops
from vitspec.tracing.replay import replay

# A table may be larger or smaller than the tokens that read it: it can be resampled, shared or indexed by offset.
TABLES = ("logit_bias", "offset_bias", ".offset_keys.", ".positions")


def flops_formula(model: ModelCase) -> int:
    """For one image. An opaque part has no formula, and counts as it was traced."""
    parts = model.recovery.parts
    known = sum(
        part.spec.flops(part.start.stream) + part.reading.further_flops for part in parts if part.spec and part.start
    )
    known += model.recovery.respelled.further_flops
    return known + sum(flops(node) for part in parts if not part.spec for node in part.nodes)


def parameter_counts(model: ModelCase) -> tuple[int, int, str]:
    """The elements of the parameters in use, what the architecture calls for, and a tensor where the two differ."""
    contents, roles = model.contents, model.recovery.weights
    tables = {name for role, source in roles.items() if any(table in role for table in TABLES) for name in source.names}
    unread = [
        value for part in model.recovery.opaque for node in part.nodes for value in node.inputs if not value.varying
    ]
    excused = {value.name for value in (*unread, *(one for node in ancestors(unread) for one in node.inputs))}
    counted = contents.trainable - tables - excused
    used = {value.name for node in model.scope.nodes for value in node.inputs if value.name in counted}
    pieces = (piece for source in roles.values() for piece in source.pieces)
    # A tensor that a weight is computed from is used whole.
    computed = {name for piece in pieces if not isinstance(piece.origin, str) for name in piece.names}
    called_for: Counter[str] = Counter()
    for source in distinct_roles(model).values():
        for piece in source.pieces:
            for name in piece.names & counted:
                called_for[name] = (
                    contents.tensors[name].numel() if name in computed else called_for[name] + piece.count
                )
    sizes = {name: contents.tensors[name].numel() for name in used if name}
    odd = next((name for name in sorted(sizes) if sizes[name] != called_for[name]), "")
    in_tables = sum(contents.tensors[name].numel() for name in tables & contents.trainable)
    return sum(sizes.values()) + in_tables, called_for.total() + in_tables, odd


def distinct_roles(model: ModelCase) -> dict[str, Source]:
    """The weight map without the repeats that are by design.

    Outputs share the steps that they all take, blocks may share a table, parallel branches a norm, and the two
    weights of a blend one number.
    """
    parallel = {part.role for part in model.recovery.parts if isinstance(part.spec, ParallelSpec)}
    families: defaultdict[str, list[Source]] = defaultdict(list)
    roles: dict[str, Source] = {}
    for role, source in model.recovery.weights.items():
        block = ".".join(role.split(".")[:2])
        if role.endswith(("logit_bias", "offset_bias", ".positions")):
            roles |= {} if source.names & set().union(*(one.names for one in families["tables"])) else {role: source}
            families["tables"].append(source)
            continue
        own = roles.get(role.replace("first_share", "own_share"))
        if own and source.names <= own.names:
            continue
        if role.startswith("readouts") or ".before." in role:
            family = "outputs"
        else:
            family = block if block in parallel and "_residual." in role else role
        if ".before." in role or not any(source.is_like(other) for other in families[family]):
            roles[role] = source
            families[family].append(source)
    return roles


def first_uses(nodes: list[Node]) -> dict[str, Node]:
    """The first of `nodes` that takes each of the model's tensors."""
    return {value.name: node for node in reversed(nodes) for value in node.inputs if value.name}


def unset_in_use(model: ModelCase) -> Iterator[tuple[str, Unset]]:
    """By name, the tensors whose unset elements reach an output. A cache that is written before it is read does not."""
    names = {id(tensor): name for name, tensor in model.contents.tensors.items()}
    outputs = list(model.trace.outputs.values())
    for unset in model.built.unset:
        if (name := names.get(id(unset.tensor))) is None:
            continue
        value = model.trace.named[name]
        results = replay(outputs, {value: value.tensor + noise(value.shape) * unset.gaps.cpu()})
        pairs = zip(results, outputs, strict=True)
        if not all(same(result.double(), output.tensor.double(), UNMOVED) for result, output in pairs):
            yield name, unset


def second_use(model: ModelCase, first: str, second: str) -> Location | None:
    """The line that leads to the role `second`, where the way to it leaves the way to `first`."""
    sites = [site_of(role, model.recovery.sites) for role in (first, second)]
    nodes = [next((node for node in model.scope.nodes if site and _lines(node) == site.stack), None) for site in sites]
    return parting_line(nodes[0], nodes[1]) if nodes[0] and nodes[1] and nodes[0] is not nodes[1] else sites[1]


def _lines(node: Node) -> tuple[tuple[str, int], ...]:
    return tuple((code.co_filename, line) for code, line in node.stack)


def playing_two_roles(model: ModelCase) -> Iterator[tuple[str, str, str]]:
    """Each trainable tensor of which some elements play two roles, with two of those roles."""
    uses: defaultdict[str, list[tuple[str, Tensor]]] = defaultdict(list)
    for role, source in distinct_roles(model).items():
        for piece in source.pieces:
            if isinstance(piece.origin, str) and piece.origin in model.contents.trainable:
                # A matrix is taken by whole rows, so its first column stands for it.
                index = piece.parts[0] if len(piece.parts) == 2 else piece.index
                uses[piece.origin].append((role, index[index >= 0]))
    for name, roles in uses.items():
        for (first, ours), (second, theirs) in combinations(roles, 2):
            if first != second and torch.isin(ours, theirs).any():
                yield name, first, second
