"""The closed formulas for parameters and FLOPs, and the model's own count of the first."""

import inspect
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations

import torch
from torch import Tensor, nn

from vitspec.implementations.arguments.signatures import names_in
from vitspec.implementations.running.unset import Unset
from vitspec.locations import is_users
from vitspec.measuring.case import ModelCase
from vitspec.measuring.train_mode import training
from vitspec.numerics import noise, same
from vitspec.outcome import Crash, Unverified
from vitspec.recovery.facts import site_of
from vitspec.recovery.measurements import FinalNorm, Readout
from vitspec.recovery.part import Part
from vitspec.recovery.sources import Source
from vitspec.reference.parts import AttentionSpec, BranchSpec, DenseSpec, GraphSpec, MlpSpec, ParallelSpec, walk
from vitspec.results import Location
from vitspec.running.runner import Run
from vitspec.tolerances import UNMOVED
from vitspec.tracing.graph import Kind, Node, ancestors, common_module, parting_line
from vitspec.tracing.products import flops
from vitspec.tracing.replay import replay

# A table may be larger or smaller than the tokens that read it: it can be resampled, shared or indexed by offset.
TABLES = ("logit_bias", "offset_bias", ".offset_keys.", ".positions")

_SETS_UP = re.compile("init|reset|load|decay|freeze|repr")  # methods that name a layer without meaning to call it
_SCALE_FREE = 1e-3  # how far a norm's eps may move its result when the input is doubled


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


@dataclass(frozen=True)
class UncalledLayer:
    name: str  # of the spare layer or tensor
    place: str  # in words
    location: Location | None


def spare_tensors(model: ModelCase) -> list[str]:
    """The parameters that no operator takes in either mode, or whose result is multiplied by 0."""
    trace, contents = model.trace, model.contents
    zeroed = {*(one.name for one in trace.zeroed), *first_uses(ancestors(trace.zeroed))}
    touched = first_uses(trace.nodes).keys() - (zeroed - first_uses(model.scope.nodes).keys())
    spare = [name for name in contents.tensors if name in (contents.trainable & contents.registered) - touched]
    with suppress(Crash, Unverified):  # equivalence.paths tells of it
        in_training = model.study(training).touched - zeroed if spare else frozenset()
        return [name for name in spare if name not in in_training]
    return spare


def uncalled_layers(model: ModelCase, spare: Sequence[str], classes: int | None) -> Iterator[UncalledLayer]:
    """`spare` are the tensors that no result depends on, and `classes` is the count that the constructor names."""
    owners = dict.fromkeys(map(_owner, spare))
    idle = [path for path in owners if all(name in spare for name in model.contents.tensors if _lies_in(name, path))]
    branches = [part for part in model.recovery.parts if part.branches]
    blocks = {
        part: common_module(node for one in branches if one.role == part.role for node in one.nodes)
        for part in branches
    }
    for part in branches:
        yield from _in_attention(model, part, spare, idle)
        yield from _gates_and_inner_norms(model, part, idle)
        yield from _layer_scales(model, part, blocks[part], spare, idle)
    outside = [path for path in idle if not any(block and _lies_in(path, block) for block in blocks.values())]
    if (
        branches
        and branches[-1].start
        and not any(isinstance(one, GraphSpec) for one in walk(model.recovery.parts[-1].spec))
    ):
        width = branches[-1].start.stream.width
        yield from _in_readout(model, [path for path in outside if not _is_optional(model, path)], width, classes)


def _in_attention(model: ModelCase, part: Part, spare: Sequence[str], idle: Sequence[str]) -> Iterator[UncalledLayer]:
    attention = part.branches[0][1].body
    if not (isinstance(attention, AttentionSpec) and part.start):
        return
    matrix = sorted((part.start.stream.width, attention.heads * attention.value_size))
    for name in (name for name in spare if _lies_in(name, part.module) and not attention.projection):
        if sorted(model.contents.tensors[name].squeeze().shape) == matrix:
            last = [node for node in part.nodes if _lies_in(f"{node.module}.", part.module)][-1]
            yield UncalledLayer(_owner(name) if _owner(name) in idle else name, "the output projection", last.location)
    if attention.heads > 1 and not (attention.query_norm and attention.key_norm):
        for path in (path for path in idle if _lies_in(path, part.module) and not _is_optional(model, path)):
            if _does(model, path, attention.head_size) == "norm":
                yield UncalledLayer(path, "the norm on queries or keys", part.location)


def _gates_and_inner_norms(model: ModelCase, part: Part, idle: Sequence[str]) -> Iterator[UncalledLayer]:
    """Each is an idle module beside the branch's own layers, of the size that the branch has inside."""
    if not (isinstance(part.spec, BranchSpec) and part.start):
        return
    body, width = part.spec.body, part.start.stream.width
    if isinstance(body, MlpSpec):
        branch, inner, is_gated, gates = "MLP", body.hidden, body.gated, [body.hidden]
    elif isinstance(body, AttentionSpec):
        inner = body.heads * body.value_size
        branch, is_gated, gates = "attention", False, [inner, body.heads]
    else:
        return
    # The layers of an MLP may stand in a Sequential, beside which the forgotten one lies.
    is_container = isinstance(model.contents.modules.get(part.module), nn.Sequential)
    owner = _owner(part.module) if is_container else part.module
    layers = [node for node in part.nodes if node.kind is Kind.PRODUCT]
    for path in idle:
        if not owner or not _lies_in(path, owner) or _is_optional(model, _child_of(owner, path)):
            continue
        shapes = [tensor.squeeze().shape for name, tensor in model.contents.tensors.items() if _owner(name) == path]
        if not is_gated and any(sorted(shape) == sorted((rows, width)) for shape in shapes for rows in gates):
            yield UncalledLayer(path, f"the gate of the {branch}", layers[-1].location)
        elif not body.inner_norm and _does(model, path, inner) == "norm":
            yield UncalledLayer(path, f"the norm inside the {branch}", layers[-1].location)


def _child_of(owner: str, path: str) -> str:
    """The module directly inside `owner` that holds `path`."""
    return f"{owner}.{path.removeprefix(f'{owner}.').partition('.')[0]}"


def _layer_scales(
    model: ModelCase, part: Part, block: str, spare: Sequence[str], idle: Sequence[str]
) -> Iterator[UncalledLayer]:
    """It is a module that scales, or a vector of the block's own that is filled with one number."""
    if not (isinstance(part.spec, BranchSpec) and part.start and block) or part.spec.residual.layer_scale:
        return
    width, site = part.start.stream.width, model.recovery.sites.get(f"{part.role}.{part.spec.name}_residual")
    vectors = ((name, model.contents.tensors[name]) for name in spare if _owner(name) == block)
    scales = [
        *(path for path in idle if _lies_in(path, block) and _does(model, path, width) == "scale"),
        *(name for name, vector in vectors if vector.numel() == width and vector.min() == vector.max() != 0),
    ]
    yield from (UncalledLayer(name, "LayerScale", site) for name in scales if not _is_optional(model, name))


def _in_readout(model: ModelCase, idle: Sequence[str], width: int, classes: int | None) -> Iterator[UncalledLayer]:
    recovery = model.recovery
    for final in (one for one in recovery.measured(FinalNorm) if not one.found):
        yield from (
            UncalledLayer(one, "the final norm", final.location) for one in idle if _does(model, one, width) == "norm"
        )
    if recovery.architecture and not any(isinstance(spec, DenseSpec) for spec in walk(recovery.architecture.readouts)):
        for name, tensor in model.contents.tensors.items():
            if _owner(name) in idle and tensor.shape == (classes, width):
                yield UncalledLayer(_owner(name), "the head", recovery.one(Readout).location)


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _lies_in(name: str, module: str) -> bool:
    return not module or name.startswith(f"{module}.")


def _does(model: ModelCase, path: str, width: int) -> str | None:
    """Whether a module is a "norm" or a "scale" of tokens of that width."""
    x, module = noise((1, 3, width)), model.contents.modules.get(path)
    with suppress(Crash), model.session(Run(x, "alone", model.weights, grad=False)) as session, session.computing():
        once, twice = module(x), module(2 * x)  # type: ignore[misc]
        if same(twice, once, _SCALE_FREE) and not same(module(x.flip(1)), once):  # type: ignore[misc]
            return "norm"
        if same(once, x * module(torch.ones_like(x))):  # type: ignore[misc]
            return "scale"
    return None


def _is_optional(model: ModelCase, path: str) -> bool:
    """Whether some method of its owner would use it, under another flag or for another task."""
    owner_path, _, name = path.rpartition(".")
    owner: nn.Module = model.contents.modules[owner_path]
    for kind in type(owner).__mro__:
        for label, member in vars(kind).items():
            code = getattr(inspect.unwrap(member) if inspect.isfunction(member) else member, "__code__", None)
            if code and is_users(code.co_filename) and not _SETS_UP.search(label) and name in names_in(code):
                return True
    return False
