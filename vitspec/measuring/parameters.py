"""A model's tensors: how many its parts call for, the roles that they play, and those that are never used."""

import inspect
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from itertools import combinations

import torch
from torch import Tensor, nn

from vitspec.implementations.arguments.introspection import names_in
from vitspec.implementations.running.unset import Unset
from vitspec.locations import is_users, running
from vitspec.measuring.by_part import replayed_outputs
from vitspec.measuring.case import ModelCase
from vitspec.measuring.train_mode import training
from vitspec.numerics import distance, noise, same
from vitspec.outcome import Crash, Unverified
from vitspec.recovery.facts import site_of
from vitspec.recovery.measurements import FinalNorm, Readout
from vitspec.recovery.part import Part
from vitspec.recovery.sources import Source, leaves_of
from vitspec.reference.parts import AttentionSpec, BranchSpec, DenseSpec, GraphSpec, MlpSpec, ParallelSpec, walk
from vitspec.reference.parts.core import is_of_a_core
from vitspec.results import Location
from vitspec.running.runner import Run
from vitspec.tolerances import UNMOVED
from vitspec.tracing.graph import Kind, Node, Value, ancestors, common_module, parting_line
from vitspec.tracing.products import flops

# A table may be larger or smaller than the tokens that read it: it can be resampled, shared or indexed by offset.
TABLES = ("logit_bias", "offset_bias", ".offset_keys.", ".positions")

_SETS_UP = re.compile("init|reset|load|decay|freeze|repr")  # methods that name a layer without meaning to call it
_SCALE_FREE = 1e-3  # how far a norm's eps may move its result when the input is doubled


def flops_formula(model: ModelCase) -> int:
    """Return the FLOPs that the parts call for on one image. An opaque part has no formula, and counts as traced."""
    total = model.recovery.respelled.further_flops
    for part in model.recovery.parts:
        if not part.spec:
            total += sum(flops(node) for node in part.nodes)
        elif part.start:
            total += part.spec.flops(part.start.stream) + part.reading.further_flops
    return total


def parameter_counts(model: ModelCase) -> tuple[int, int, str]:
    """Return the elements of the parameters in use, how many the parts call for, and a tensor where the two differ."""
    contents = model.contents
    tables: set[str] = set()
    computed: set[str] = set()  # a tensor that a weight is computed from is used whole
    for role, source in model.recovery.weights.items():
        if any(table in role for table in TABLES):
            tables |= source.names
        for piece in source.pieces:
            if not isinstance(piece.origin, str):
                computed |= piece.names
    counted = contents.trainable - tables - _taken_by_opaque_parts(model)

    called_for: Counter[str] = Counter()
    for source in distinct_roles(model).values():
        for piece in source.pieces:
            for name in piece.names & counted:
                if name in computed:
                    called_for[name] = contents.tensors[name].numel()
                else:
                    called_for[name] += piece.count
    in_use = {name: contents.tensors[name].numel() for name in first_uses(model.scope.nodes) if name in counted}
    odd = min((name for name in in_use if in_use[name] != called_for[name]), default="")
    in_tables = sum(contents.tensors[name].numel() for name in tables & contents.trainable)
    return sum(in_use.values()) + in_tables, called_for.total() + in_tables, odd


def _taken_by_opaque_parts(model: ModelCase) -> set[str]:
    constants = []
    for part in model.recovery.opaque:
        constants += [value for value in inputs_of_nodes(part.nodes) if not value.varying]
    return {value.name for value in (*constants, *inputs_of_nodes(ancestors(constants))) if value.name}


def inputs_of_nodes(nodes: Iterable[Node]) -> list[Value]:
    """List all the values that these operators take, in order and with repeats."""
    values = []
    for node in nodes:
        values += node.inputs
    return values


def distinct_roles(model: ModelCase) -> dict[str, Source]:
    """Return the weight map without the repeats that are by design.

    Outputs share the steps that they all take, blocks may share a table, parallel branches a norm, and the two
    weights of a blend one number. What a core does with its tensors is not known.
    """
    parallel = {part.role for part in model.recovery.parts if isinstance(part.spec, ParallelSpec)}
    families: defaultdict[str, list[Source]] = defaultdict(list)  # within each, a weight may be shared
    tables: set[str] = set()
    roles: dict[str, Source] = {}
    for role, source in model.recovery.weights.items():
        block = ".".join(role.split(".")[:2])
        if is_of_a_core(role):
            continue
        if role.endswith(("logit_bias", "offset_bias", ".positions")):
            if tables.isdisjoint(source.names):
                roles[role] = source
            tables |= source.names
            continue
        own = roles.get(role.replace("first_share", "own_share"))
        if own and source.names <= own.names:
            continue
        if role.startswith("readouts") or ".before." in role:
            family = "outputs"
        elif block in parallel and "_residual." in role:
            family = block
        else:
            family = role
        if ".before." in role or not any(source.is_like(other) for other in families[family]):
            roles[role] = source
            families[family].append(source)
    return roles


def first_uses(nodes: list[Node]) -> dict[str, Node]:
    """Return the first of `nodes` that takes each of the model's tensors, by the tensor's name."""
    uses = {}
    for node in reversed(nodes):
        for value in node.inputs:
            if value.name:
                uses[value.name] = node
    return uses


def unset_in_use(model: ModelCase) -> Iterator[tuple[str, Unset]]:
    """Yield the tensors whose unset elements reach an output. A cache that is written before it is read does not."""
    names = {id(tensor): name for name, tensor in model.contents.tensors.items()}
    trace = model.trace
    for unset in model.built.unset:
        name = names.get(id(unset.tensor))
        if name is None:
            continue
        value = trace.named[name]
        disturbed = value.tensor + noise(value.shape) * unset.gaps.cpu()
        recorded = {key: output.tensor for key, output in trace.outputs.items()}
        if distance(replayed_outputs(trace, recorded, {value: disturbed}), recorded) > UNMOVED:
            yield name, unset


def second_use(model: ModelCase, first: str, second: str) -> Location | None:
    """Find the line that leads to the role `second`, where the way to it leaves the way to `first`."""
    site = site_of(second, model.recovery.sites)
    earlier, later = _node_at(model, site_of(first, model.recovery.sites)), _node_at(model, site)
    if earlier and later and earlier is not later:
        return parting_line(earlier, later)
    return site


def _node_at(model: ModelCase, site: Location | None) -> Node | None:
    """Return the first operator that is reached through the same lines as this site."""
    if site is None:
        return None
    for node in model.scope.nodes:
        if tuple((code.co_filename, line) for code, line in node.stack) == site.stack:
            return node
    return None


def playing_two_roles(model: ModelCase) -> Iterator[tuple[str, str, str]]:
    """Yield each trainable tensor of which some elements play two roles, with two of those roles."""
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
    """A layer that is built and never called, and the empty place that it would fit."""

    name: str  # of the spare layer or tensor
    place: str  # in words
    location: Location | None


class _Effect(Enum):
    """What a spare module does to tokens when it is called by itself."""

    NORM = auto()
    SCALE = auto()


def spare_tensors(model: ModelCase) -> list[str]:
    """List the parameters that no operator takes in either mode, or whose result is multiplied by 0."""
    trace, contents = model.trace, model.contents
    zeroed = {value.name for value in trace.zeroed} | first_uses(ancestors(trace.zeroed)).keys()
    only_zeroed = zeroed - first_uses(model.scope.nodes).keys()
    touched = first_uses(trace.nodes).keys() - only_zeroed
    untouched = (contents.trainable & contents.registered) - touched
    if untouched:
        with suppress(Crash, Unverified):  # equivalence.paths tells of it
            untouched -= model.study(training).touched - zeroed
    return [name for name in contents.tensors if name in untouched]


def read_as_numbers(model: ModelCase) -> Iterator[tuple[str, Location]]:
    """Yield each trainable tensor that reaches an output only as a number of Python's, with the line that reads it."""
    unused = model.contents.trainable - first_uses(model.scope.nodes).keys()
    for value, stack in model.trace.read_by_python.items():
        names = {leaf.name for leaf in (value, *leaves_of(value))}
        for name in sorted(unused & names) if value.is_floating_point() and stack else ():
            run = partial(model.run, model.images(model.batch), "on other weights")
            if distance(run(weights={**model.weights, name: 1.5 * model.weights[name]}), run()) > UNMOVED:
                yield name, running(stack, "")


def uncalled_layers(model: ModelCase, spare: Sequence[str], classes: int | None) -> Iterator[UncalledLayer]:
    """Yield each spare layer that fits a place which nothing else fills, such as a missing output projection.

    `spare` are the tensors that no result depends on, and `classes` is the count that the constructor names.
    """
    idle = []  # the modules of which every tensor is spare
    for path in dict.fromkeys(map(_owner, spare)):
        if all(name in spare for name in model.contents.tensors if _lies_in(name, path)):
            idle.append(path)
    branches = [part for part in model.recovery.parts if part.branches]
    nodes_by_block: dict[str, list[Node]] = {}
    for part in branches:
        nodes_by_block.setdefault(part.role, []).extend(part.nodes)
    blocks = {role: common_module(nodes) for role, nodes in nodes_by_block.items()}
    for part in branches:
        yield from _in_attention(model, part, spare, idle)
        yield from _gates_and_inner_norms(model, part, idle)
        yield from _layer_scales(model, part, blocks[part.role], spare, idle)

    has_dense_head = any(isinstance(spec, GraphSpec) for spec in walk(model.recovery.parts[-1].spec))
    if branches and branches[-1].start and not has_dense_head:
        outside = []
        for path in idle:
            is_in_a_block = any(block and _lies_in(path, block) for block in blocks.values())
            if not is_in_a_block and not _is_optional(model, path):
                outside.append(path)
        yield from _in_readout(model, outside, branches[-1].start.stream.width, classes)


def _in_attention(model: ModelCase, part: Part, spare: Sequence[str], idle: Sequence[str]) -> Iterator[UncalledLayer]:
    """Yield what could be the output projection, or the norm on queries or keys, of an attention that lacks it."""
    attention = part.branches[0][1].body
    if not (isinstance(attention, AttentionSpec) and part.start):
        return
    if not attention.projection:
        matrix = sorted((part.start.stream.width, attention.heads * attention.value_size))
        for name in spare:
            if _lies_in(name, part.module) and sorted(model.contents.tensors[name].squeeze().shape) == matrix:
                last = [node for node in part.nodes if _lies_in(f"{node.module}.", part.module)][-1]
                layer = _owner(name) if _owner(name) in idle else name
                yield UncalledLayer(layer, "the output projection", last.location)
    if attention.heads > 1 and not (attention.query_norm and attention.key_norm):
        for path in idle:
            if not _lies_in(path, part.module) or _is_optional(model, path):
                continue
            if _effect(model, path, attention.head_size) is _Effect.NORM:
                yield UncalledLayer(path, "the norm on queries or keys", part.location)


def _gates_and_inner_norms(model: ModelCase, part: Part, idle: Sequence[str]) -> Iterator[UncalledLayer]:
    """Yield each idle module beside a branch's own layers that has the size of a gate or of a norm inside it."""
    if not (isinstance(part.spec, BranchSpec) and part.start):
        return
    body, width = part.spec.body, part.start.stream.width
    if isinstance(body, MlpSpec):
        branch, inner = "MLP", body.hidden
        gates = [] if body.gated else [sorted((inner, width))]
    elif isinstance(body, AttentionSpec):
        branch, inner = "attention", body.heads * body.value_size
        gates = [sorted((inner, width)), sorted((body.heads, width))]  # on each feature, or on each head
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
        if any(sorted(shape) in gates for shape in shapes):
            yield UncalledLayer(path, f"the gate of the {branch}", layers[-1].location)
        elif not body.inner_norm and _effect(model, path, inner) is _Effect.NORM:
            yield UncalledLayer(path, f"the norm inside the {branch}", layers[-1].location)


def _child_of(owner: str, path: str) -> str:
    """Return the module directly inside `owner` that holds `path`."""
    return f"{owner}.{path.removeprefix(f'{owner}.').partition('.')[0]}"


def _layer_scales(
    model: ModelCase, part: Part, block: str, spare: Sequence[str], idle: Sequence[str]
) -> Iterator[UncalledLayer]:
    """Yield each idle module of a block that scales, and each spare vector of its own that holds one number."""
    if not (isinstance(part.spec, BranchSpec) and part.start and block) or part.spec.residual.layer_scale or part.core:
        return
    width, site = part.start.stream.width, model.recovery.sites.get(f"{part.role}.{part.spec.name}_residual")
    scales = [path for path in idle if _lies_in(path, block) and _effect(model, path, width) is _Effect.SCALE]
    for name in spare:
        vector = model.contents.tensors[name]
        if _owner(name) == block and vector.numel() == width and vector.min() == vector.max() != 0:
            scales.append(name)
    for name in scales:
        if not _is_optional(model, name):
            yield UncalledLayer(name, "LayerScale", site)


def _in_readout(model: ModelCase, idle: Sequence[str], width: int, classes: int | None) -> Iterator[UncalledLayer]:
    """Yield what could be the final norm, or the head, of a model that lacks it."""
    recovery = model.recovery
    for final in recovery.measured(FinalNorm):
        for path in idle:
            if not final.found and _effect(model, path, width) is _Effect.NORM:
                yield UncalledLayer(path, "the final norm", final.location)
    if recovery.is_whole and not any(isinstance(spec, DenseSpec) for spec in walk(recovery.listed.readouts)):
        for name, tensor in model.contents.tensors.items():
            if _owner(name) in idle and tensor.shape == (classes, width):
                yield UncalledLayer(_owner(name), "the head", recovery.one(Readout).location)


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _lies_in(name: str, module: str) -> bool:
    return not module or name.startswith(f"{module}.")


def _effect(model: ModelCase, path: str, width: int) -> _Effect | None:
    """Call a module on tokens of that width, and tell whether it acts as a norm, as a scale, or as neither."""
    module = model.contents.modules.get(path)
    if module is None:
        return None
    x = noise((1, 3, width))
    with suppress(Crash), model.session(Run(x, "alone", model.weights, grad=False)) as session, session.computing():
        once, twice = module(x), module(2 * x)
        if same(twice, once, _SCALE_FREE) and not same(module(x.flip(1)), once):
            return _Effect.NORM
        if same(once, x * module(torch.ones_like(x))):
            return _Effect.SCALE
    return None


def _is_optional(model: ModelCase, path: str) -> bool:
    """Tell whether some method of a layer's owner would use it, under another flag or for another task."""
    owner_path, _, name = path.rpartition(".")
    owner: nn.Module = model.contents.modules[owner_path]
    for kind in type(owner).__mro__:
        for label, member in vars(kind).items():
            if inspect.isfunction(member):
                member = inspect.unwrap(member)
            code = getattr(member, "__code__", None)
            if code and is_users(code.co_filename) and not _SETS_UP.search(label) and name in names_in(code):
                return True
    return False
