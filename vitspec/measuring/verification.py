"""Run the model and the reference, forwards and backwards, on weights and images that recovery never saw."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor, nn

from vitspec.measuring.batch import select_images
from vitspec.measuring.by_part import FRESH, diverging_maps, inputs_of, leading, replayed, replayed_outputs
from vitspec.measuring.case import ModelCase
from vitspec.numerics import Outputs, as_share, distance, largest, noise, relative_error
from vitspec.outcome import Crash, Unverified
from vitspec.recovery.outputs import is_loss, with_head_means
from vitspec.recovery.part import ATTENTION, MLP
from vitspec.recovery.reading import Binding
from vitspec.recovery.sources import Source, WeightMap
from vitspec.reference.assembly import AssembledViT
from vitspec.results import AttentionMaps, Location, StageReport
from vitspec.running.runner import Run
from vitspec.tolerances import TOLERANCE, UNMOVED
from vitspec.tracing.graph import Kind, Trace, Value, between
from vitspec.workers.memory import return_free_pages

INPUT = "the input"  # stands among the names of the tensors, for the images' gradient


@dataclass(frozen=True)
class ReplayedCall:
    """A call of the model that a replay of its trace is to repeat."""

    given: Mapping[Value, Tensor]  # to the replay, in place of what was traced
    outputs: Outputs  # that the model gave
    directions: Outputs  # on which they were projected for the backward pass


@dataclass(frozen=True)
class Verification:
    connected: frozenset[str]  # the tensors that get a gradient
    moving: frozenset[str]  # those whose gradient is more than rounding, as that of a key's bias is not
    input_gradient: Tensor | None  # its size at each element of an image
    crash: Crash | None  # in the backward pass
    stages: tuple[StageReport, ...] = ()  # empty if there is no reference to compare with
    gradients: Mapping[str, float] = field(default_factory=dict)  # the error for INPUT and for each tensor
    maps: AttentionMaps | None = None


class Remainders:
    """The model's gradients, less the expected ones.

    Each expected gradient is taken off as soon as the backward pass has made it, and is then dropped, so that only one
    set is ever held. What is left at the end is the error.
    """

    def __init__(self, gradients: Outputs, weights: Mapping[str, Tensor]) -> None:
        """Start from the model's `gradients` on `weights`. They are changed in place."""
        self._left, self._weights = gradients, weights
        self._order: list[str] = []
        self._met: set[str] = set()
        self._scale = 0.0  # the largest element of any that was taken off

    def follow(self, reference: nn.Module, roles: WeightMap, trainable: Collection[str]) -> None:
        """Take off the gradients of each backward pass through `reference`, carried back through the weight map."""
        for role, parameter in reference.named_parameters():
            names = [name for name in sorted(roles[role].names) if name in trainable]
            if names:
                self._order += names
                parameter.register_post_accumulate_grad_hook(partial(self._carry_back, roles[role], names))
            else:
                parameter.requires_grad_(False)

    def leaf(self, name: str) -> Tensor:
        """Return a stand-in for one of the weights, whose gradient is taken off in each backward pass."""
        leaf = self._weights[name].detach().requires_grad_()
        leaf.register_post_accumulate_grad_hook(lambda tensor: self._take_off(name, _popped_gradient(tensor)))
        self._order.append(name)
        return leaf

    def errors(self) -> dict[str, float]:
        """Return what is left of each gradient that was expected, as a share of the largest element of all."""
        names = [name for name in dict.fromkeys(self._order) if name in self._met]
        return {name: as_share(largest(self._left[name]), self._scale) for name in names}

    def _carry_back(self, source: Source, names: list[str], parameter: Tensor) -> None:
        gradient = _popped_gradient(parameter)
        view = source.view_of(self._left)
        if view is not None:  # the usual case, which needs no copy
            self._met.update(names)
            self._scale = max(self._scale, largest(gradient))
            view.sub_(gradient)
            return
        leaves = {name: self._weights[name].detach().requires_grad_() for name in names}
        with torch.enable_grad():
            shares = torch.autograd.grad(source.read({**self._weights, **leaves}), list(leaves.values()), gradient)
        for name, share in zip(names, shares, strict=True):
            self._take_off(name, share)

    def _take_off(self, name: str, gradient: Tensor) -> None:
        self._met.add(name)
        self._scale = max(self._scale, largest(gradient))
        if name in self._left:
            self._left[name].sub_(gradient)
        else:
            self._left[name] = -gradient


def _popped_gradient(leaf: Tensor) -> Tensor:
    gradient, leaf.grad = leaf.grad, None
    assert gradient is not None
    return gradient


def verification(model: ModelCase) -> Verification:
    """Compare the model's stages, outputs and gradients with the reference's, on fresh weights and images.

    One backward pass checks every output: that of their projection on random directions. Where the reference cannot
    express the whole model, only the gradients are compared, with those of a replay of the trace.
    """
    recovery = model.recovery
    weights = model.draw(FRESH)
    images = model.images(model.batch, salt=2)
    directions = _random_directions(model, len(images))
    outputs, gradients, crash = _gradient_pass(model, weights, images, directions)
    of_input = gradients.pop(INPUT, None)
    input_sizes = None if of_input is None else of_input.abs().sum(0)
    seen = Verification(frozenset(gradients), _moving(gradients), input_sizes, crash)
    if not recovery.is_whole and crash:
        return seen  # the replay may lack the same derivative
    if not recovery.is_whole:
        calls = []
        for slot, image in enumerate(images):
            given = inputs_of(model.trace, weights, image[None])
            calls.append(ReplayedCall(given, select_images(outputs, slot), select_images(directions, slot)))
        due = {name: weights[name] for name in sorted(beyond_unread_cuts(model))}
        errors = errors_against_replay(model.trace, calls, due, gradients, in_turn=not model.is_small)
        return replace(seen, gradients=errors or {})

    if not model.is_small:
        return_free_pages()  # the peak follows, and the gradients have cut the space of the activations into shreds
    reference = model.reference(weights)
    remainders = Remainders(gradients, weights)
    remainders.follow(reference, recovery.weights, model.contents.trainable)
    expected_stages, expected_outputs = _reference_pass(model, reference, images.requires_grad_(), directions)
    assert images.grad is not None
    if of_input is None:
        of_input = torch.zeros_like(images.grad)
    errors = {INPUT: relative_error(of_input, images.grad)} | remainders.errors()
    gradients.clear()  # most of the memory in use
    stages, maps = _compare_stages(model, weights, images[:1].detach(), expected_stages)
    stages += _compare_outputs(model, outputs, expected_outputs)
    return replace(seen, stages=tuple(stages), gradients=errors, maps=maps)


def _moving(gradients: Outputs) -> frozenset[str]:
    """Return the tensors whose gradient is more than rounding, beside the largest of all."""
    sizes = {name: largest(gradient) for name, gradient in gradients.items()}
    faintest = UNMOVED * max(sizes.values(), default=0)
    return frozenset(name for name, size in sizes.items() if size > faintest)


def _compare_stages(
    model: ModelCase, weights: Mapping[str, Tensor], image: Tensor, expected: Outputs
) -> tuple[list[StageReport], AttentionMaps | None]:
    """Hold each stage of one image against the reference's. Return the first attention weights that differ, too."""
    views = model.recovery.stages
    actual = replayed(model, views.values(), weights, image)
    reports, maps = [], None
    for name, stage in expected.items():
        if name in views:
            view = views[name]
            tokens = leading(stage[0], view)
            reports.append(StageReport(name, (1, *view.shape), relative_error(actual[view], tokens), view.location))
            maps = maps or diverging_maps(name, actual[view], tokens)
    return reports, maps


def _compare_outputs(model: ModelCase, actual: Outputs, expected: Outputs) -> list[StageReport]:
    reports = []
    for name, binding in model.recovery.outputs.items():
        value, rows = model.trace.outputs[name], expected[name]
        if is_loss(value):
            rows = rows.mean(0, keepdim=True)
        label = binding.stage if binding.is_readout else f"output `{name}`"
        reports.append(StageReport(label, tuple(value.shape), relative_error(actual[name], rows), value.location))
    return reports


def matches_the_reference(model: ModelCase) -> bool:
    """Tell whether there is a whole reference, and the model agrees with it in float64."""
    stages = model.study(verification).stages
    return bool(stages) and all((stage.error or 0) <= TOLERANCE for stage in stages)


def bound_outputs(bindings: Mapping[str, Binding], stages: Mapping[str, Tensor]) -> Outputs:
    """Lay out the reference's stages as the model's outputs, by image."""
    stages = with_head_means(stages, bindings)
    return {name: stages[binding.stage].flatten(1)[:, binding.index] for name, binding in bindings.items()}


def errors_against_replay(
    trace: Trace,
    calls: Sequence[ReplayedCall],
    weights: Mapping[str, Tensor],
    gradients: Outputs,
    in_turn: bool = False,
) -> dict[str, float] | None:
    """Compare the model's `gradients`, summed over `calls`, with those that a replay of its trace gives to `weights`.

    The trace stands in for the reference: it has the model's operators and masks, but no `detach` and no hand-written
    backward. Return None if it does not give the model's outputs. `gradients` are used up. With `in_turn`, each call
    has a backward pass of its own, so that a large model holds one set of activations and one of gradients.
    """
    remainders = Remainders(gradients, weights)
    leaves = {trace.named[name]: remainders.leaf(name) for name in weights if name in trace.named}
    passes = [[call] for call in calls] if in_turn else [list(calls)]
    for together in passes:
        with torch.enable_grad():
            total = torch.zeros(())
            for call in together:
                results = replayed_outputs(trace, call.outputs, {**call.given, **leaves})
                if distance(results, call.outputs) > TOLERANCE:
                    return None
                total = total + projection(results, call.directions)
            if total.requires_grad:
                total.backward()
    return remainders.errors()


def beyond_unread_cuts(model: ModelCase) -> set[str]:
    """Return the trainable tensors whose gradient no opaque part outside the branches cuts, as one may by design."""
    cuts = []
    for part in model.recovery.opaque:
        if part.kind not in (ATTENTION, MLP):
            cuts += [node.order for node in part.nodes if node.detached]
    if not cuts:
        return model.contents.trainable
    later: set[str] = set()
    for part in model.recovery.parts:
        if part.nodes and part.nodes[0].order > max(cuts):
            for source in part.reading.sources.values():
                later |= source.names
    return model.contents.trainable & later


def detached_at(model: ModelCase, name: str | None = None) -> Location | None:
    """Find the line that cuts the gradient, or that of one tensor. A maximum taken off before a softmax needs none."""
    nodes = between([model.trace.named[name]], model.trace.outputs.values()) if name else model.scope.nodes
    cuts = [node for node in nodes if node.detached and node.output.is_floating_point()]
    for node in cuts:
        if not any(_is_a_maximum(value) for value in (node.output, *node.inputs)):
            return node.location
    if cuts:
        return cuts[0].location
    for output, value in model.trace.outputs.items():
        if output in model.trace.detached:
            return value.location
    return None


def _is_a_maximum(value: Value) -> bool:
    while value.node and (value.node.kind is Kind.MOVE or value.node.name == "maximum"):
        value = max(value.node.inputs, key=lambda earlier: earlier.varying, default=Value(value.tensor))
    return value.node is not None and value.node.name in ("amax", "max")


def _reference_pass(
    model: ModelCase, reference: AssembledViT, images: Tensor, directions: Outputs
) -> tuple[Outputs, Outputs]:
    """Run the reference forwards and backwards. Return the stages of the first image, and the outputs of all.

    A large model takes the images in turn, to save memory, and the first one last, since its stages are kept.
    """
    step = len(images) if model.is_small else 1
    chunks: list[Outputs] = []
    for start in reversed(range(0, len(images), step)):
        slots = slice(start, start + step)
        with torch.enable_grad():
            stages = reference.stages(images[slots])
            bound = bound_outputs(model.recovery.outputs, stages)
            projection(bound, select_images(directions, slots)).backward()
        stages = _detached(stages) if start == 0 else {}
        chunks.insert(0, _detached(bound))
    outputs = {}
    for name in chunks[0]:
        outputs[name] = torch.cat([chunk[name] for chunk in chunks])
    return stages, outputs


def _detached(tensors: Outputs) -> Outputs:
    return {name: tensor.detach() for name, tensor in tensors.items()}


def projection(outputs: Outputs, directions: Outputs) -> Tensor:
    """Return the dot product of all the outputs with their directions."""
    total = torch.zeros(())
    for name, output in outputs.items():
        total = total + (output * directions[name]).sum()
    return total


def _random_directions(model: ModelCase, count: int) -> Outputs:
    """Draw a direction for each output of `count` images.

    It is zero for a hidden state or an attention map that is returned detached, as it may be for plotting.
    """
    trace, bindings = model.trace, model.recovery.outputs
    directions = {}
    for number, (name, value) in enumerate(trace.outputs.items()):
        if is_loss(value):
            directions[name] = torch.ones(count, dtype=torch.float64)
        elif name in trace.detached and name in bindings and not bindings[name].is_readout:
            directions[name] = torch.zeros(count, *value.shape, dtype=torch.float64)
        else:
            directions[name] = noise((count, *value.shape), number)
    return directions


def _gradient_pass(
    model: ModelCase, weights: Mapping[str, Tensor], images: Tensor, directions: Outputs
) -> tuple[Outputs, Outputs, Crash | None]:
    """Return the model's outputs, the gradients of their projection on `directions`, and any crash on the way back."""
    given = images.clone().requires_grad_()
    outputs = None
    try:
        with model.session(Run(given, "in the backward pass", weights, torch.float64)) as session:
            returned = session.call()
            outputs = model.by_image(returned, len(images))
            if model.recovery.is_whole:  # whose loss is each image's, and counts as often
                for name, value in model.trace.outputs.items():
                    if is_loss(value):
                        outputs[name] = returned[name].expand(len(images))
            session.backward([projection(outputs, directions)])
            gradients = session.gradients()
    except Crash as crash:
        if outputs is None:
            raise Unverified("The model does not run on a batch.", crash.location, "shape.output") from None
        return _detached(outputs), {}, crash
    if given.grad is not None:
        gradients[INPUT] = given.grad
    return _detached(outputs), gradients, None
