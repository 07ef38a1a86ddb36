"""Run the model and the reference, forwards and backwards, on weights and images that recovery never saw."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor, nn

from vitspec.measuring.by_part import FRESH, diverging_maps, leading, replayed
from vitspec.measuring.case import ModelCase
from vitspec.numerics import Outputs, largest, noise, relative_error
from vitspec.outcome import Crash, Unverified
from vitspec.recovery.outputs import is_loss, with_head_means
from vitspec.recovery.reading import Binding
from vitspec.recovery.sources import Source, WeightMap
from vitspec.recovery.views import TensorView
from vitspec.reference.assembly import AssembledViT
from vitspec.results import AttentionMaps, Location, StageReport
from vitspec.running.runner import Run
from vitspec.tolerances import TOLERANCE, UNMOVED
from vitspec.tracing.drawn_weights import Weights
from vitspec.tracing.graph import Kind, Value
from vitspec.workers.memory import return_free_pages


@dataclass(frozen=True)
class Verification:
    connected: frozenset[str]  # the tensors that get a gradient
    moving: frozenset[str]  # those whose gradient is more than rounding, as that of a key's bias is not
    input_gradient: Tensor | None  # its size at each element of an image
    crash: Crash | None  # in the backward pass
    stages: tuple[StageReport, ...] = ()  # empty if there is no reference to compare with
    gradients: Mapping[str, float] = field(default_factory=dict)  # the error for "the input" and for each tensor
    maps: AttentionMaps | None = None


def verification(model: ModelCase) -> Verification:
    recovery = model.recovery
    weights = model.draw(FRESH)
    images = model.images(model.batch, salt=2)
    directions = random_directions(model, len(images))
    outputs, gradients, crash = gradient_pass(model, weights, images, directions)
    of_input = gradients.pop("the input", None)
    sizes = {name: largest(one) for name, one in gradients.items() if one.numel()}
    faintest = UNMOVED * max(sizes.values(), default=0)
    moving = frozenset(name for name, size in sizes.items() if size > faintest)
    seen = Verification(frozenset(gradients), moving, None if of_input is None else of_input.abs().sum(0), crash)
    if recovery.architecture is None and crash:
        return seen  # the replay may lack the same derivative
    if recovery.architecture is None:
        return replace(seen, gradients=_against_replay(model, weights, images, directions, outputs, gradients))
    if not model.is_small:
        return_free_pages()  # the peak follows, and the gradients have cut the space of the activations into shreds
    reference = model.reference(weights)
    remainders = Remainders(gradients, weights, model.contents.trainable)
    remainders.follow(reference, recovery.weights)
    expected, bound = _reference_pass(model, reference, images.requires_grad_(), directions)
    assert images.grad is not None
    errors = {"the input": relative_error(images.grad * 0 if of_input is None else of_input, images.grad)}
    errors |= remainders.errors()
    gradients.clear()  # most of the memory in use
    actual, stages, maps = replayed(model, recovery.stages.values(), weights, images[:1].detach()), [], None
    for name, view in ((name, recovery.stages[name]) for name in expected if name in recovery.stages):
        own = leading(expected[name][0], view)
        stages.append(StageReport(name, (1, *view.shape), relative_error(actual[view], own), view.location))
        maps = maps or diverging_maps(name, actual[view], own)
    for name, binding in recovery.outputs.items():
        is_mean = is_loss(model.trace.outputs[name])
        error = relative_error(outputs[name], bound[name].mean(0, keepdim=True) if is_mean else bound[name])
        label = binding.stage if binding.is_readout else f"output `{name}`"
        shape = tuple(model.trace.outputs[name].shape)
        stages.append(StageReport(label, shape, error, model.trace.outputs[name].location))
    return replace(seen, stages=tuple(stages), gradients=errors, maps=maps)


def matches_the_reference(model: ModelCase) -> bool:
    """Whether there is a whole reference, and the model agrees with it in float64."""
    stages = model.study(verification).stages
    return bool(stages) and all((stage.error or 0) <= TOLERANCE for stage in stages)


def bound_outputs(bindings: Mapping[str, Binding], stages: Mapping[str, Tensor]) -> Outputs:
    """The reference's stages, laid out as the model's outputs, by image."""
    stages = with_head_means(stages, bindings)
    return {name: stages[binding.stage].flatten(1)[:, binding.index] for name, binding in bindings.items()}


def _against_replay(
    model: ModelCase, weights: Weights, images: Tensor, directions: Outputs, outputs: Outputs, gradients: Outputs
) -> dict[str, float]:
    """Without a whole reference, the trace stands in for it: it has the verified parts, and no cut in its gradient."""
    names = sorted(beyond_unread_cuts(model))
    leaves = {name: weights[name].detach().requires_grad_() for name in names}
    views = {name: TensorView.whole(model.trace.outputs[name]) for name in outputs}
    for slot, image in enumerate(images):
        with torch.enable_grad():
            results = replayed(model, views.values(), weights | leaves, image[None])
            own = {name: results[view] for name, view in views.items()}
            if any(relative_error(own[name].detach(), outputs[name][slot]) > TOLERANCE for name in own):
                return {}
            if (total := projection(own, {name: one[slot] for name, one in directions.items()})).requires_grad:
                total.backward()
    return gradient_errors(gradients, {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None})


def gradient_errors(actual: Outputs, expected: Outputs) -> dict[str, float]:
    """Each beside the largest element of all that are expected."""
    scale = max(map(largest, expected.values()), default=0) or 1
    return {name: largest(one - actual.get(name, 0)) / scale for name, one in expected.items()}


def beyond_unread_cuts(model: ModelCase) -> set[str]:
    """The trainable tensors whose gradient passes through no opaque part that cuts it, as one may by design."""
    cuts = [node.order for part in model.recovery.opaque for node in part.nodes if node.detached]
    later = (part for part in model.recovery.parts if part.nodes and part.nodes[0].order > max(cuts, default=-1))
    names = {name for part in later for source in part.reading.sources.values() for name in source.names}
    return model.contents.trainable & names if cuts else model.contents.trainable


def detached_at(model: ModelCase) -> Location | None:
    """The line at which the gradient is cut. A row's maximum, taken off before a softmax, needs none."""
    cut = [node for node in model.scope.nodes if node.detached and node.output.is_floating_point()]
    cut = [node for node in cut if not any(map(_is_a_maximum, (node.output, *node.inputs)))] or cut
    loose = (value.location for name, value in model.trace.outputs.items() if name in model.trace.detached)
    return cut[0].location if cut else next(loose, None)


def _is_a_maximum(value: Value) -> bool:
    while value.node and (value.node.kind is Kind.MOVE or value.node.name == "maximum"):
        value = max(value.node.inputs, key=lambda one: one.varying, default=Value(value.tensor))
    return value.node is not None and value.node.name in ("amax", "max")


def _reference_pass(
    model: ModelCase, reference: AssembledViT, images: Tensor, directions: Outputs
) -> tuple[Outputs, Outputs]:
    """The stages of the first image, and the outputs of all. A large model takes them in turn, to save memory."""
    step = len(images) if model.is_small else 1
    parts: list[Outputs] = []
    for start in reversed(range(0, len(images), step)):
        with torch.enable_grad():
            stages = reference.stages(images[start : start + step])
            bound = bound_outputs(model.recovery.outputs, stages)
            projection(bound, {name: one[start : start + step] for name, one in directions.items()}).backward()
        stages = {name: stage.detach() for name, stage in stages.items()} if start == 0 else {}
        parts.insert(0, bound)
    return stages, {name: torch.cat([part[name].detach() for part in parts]) for name in parts[0]}


def projection(outputs: Outputs, directions: Outputs) -> Tensor:
    return sum(((one * directions[name]).sum() for name, one in outputs.items()), torch.zeros(()))


def random_directions(model: ModelCase, count: int) -> Outputs:
    """Zero for a hidden state or an attention map that is returned detached, as it may be for plotting."""
    trace, bindings = model.trace, model.recovery.outputs
    for_show = {name for name in trace.detached if name in bindings and not bindings[name].is_readout}
    return {
        name: torch.ones(count).double()
        if is_loss(one)
        else noise((count, *one.shape), number) * (name not in for_show)
        for number, (name, one) in enumerate(trace.outputs.items())
    }


def gradient_pass(
    model: ModelCase, weights: Weights, images: Tensor, directions: Outputs
) -> tuple[Outputs, Outputs, Crash | None]:
    """The model's outputs, the gradients of their projection on `directions`, and any crash on the way back."""
    given, outputs, gradients = images.clone().requires_grad_(), None, {}
    try:
        with model.session(Run(given, "in the backward pass", weights, torch.float64)) as session:
            returned = session.call()
            try:
                outputs = model.by_image(returned, len(images))
                if model.recovery.architecture:  # whose loss is each image's, and counts as often
                    losses = (name for name, value in model.trace.outputs.items() if is_loss(value))
                    outputs |= {name: returned[name].expand(len(images)) for name in losses}
            except Unverified as unverified:
                problem = unverified
            else:
                session.backward([projection(outputs, directions)])
                gradients = session.gradients()
                if given.grad is not None:
                    gradients["the input"] = given.grad
    except Crash as crash:
        if outputs is None:
            raise Unverified("The model does not run on a batch.", crash.location, "shape.output") from None
        return {name: output.detach() for name, output in outputs.items()}, {}, crash
    if outputs is None:
        raise problem
    return {name: output.detach() for name, output in outputs.items()}, gradients, None


class Remainders:
    def __init__(self, gradients: dict[str, Tensor], weights: Weights, trainable: Collection[str]) -> None:
        """`gradients` are the model's, on `weights`. They are used up."""
        self._left, self._weights, self._trainable = gradients, weights, trainable
        self._order: list[str] = []
        self._met: set[str] = set()
        self._scale = 1e-300  # the largest element of any that was taken off

    def follow(self, reference: nn.Module, roles: WeightMap) -> None:
        """From now on, each backward pass through `reference` is carried back through the weight map."""
        for role, parameter in reference.named_parameters():
            if names := [name for name in sorted(roles[role].names) if name in self._trainable]:
                self._order += names
                parameter.register_post_accumulate_grad_hook(partial(self._take_off, roles[role], names))
            else:
                parameter.requires_grad_(False)

    def errors(self) -> dict[str, float]:
        """What is left of each gradient, beside the largest of all, in the order of the reference's parameters."""
        sizes = {name: largest(self._left[name]) for name in dict.fromkeys(self._order) if name in self._met}
        return {name: math.inf if math.isnan(size) else size / self._scale for name, size in sizes.items()}

    def _take_off(self, source: Source, names: list[str], parameter: Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        assert gradient is not None
        self._met.update(names)
        if (view := source.view_of(self._left)) is not None:
            self._scale = max(self._scale, largest(gradient))
            view.sub_(gradient)
            return
        leaves = {name: self._weights[name].detach().requires_grad_() for name in names}
        with torch.enable_grad():
            shares = torch.autograd.grad(source.read({**self._weights, **leaves}), list(leaves.values()), gradient)
        for name, share in zip(names, shares, strict=True):
            self._scale = max(self._scale, largest(share))
            self._left[name] = self._left[name].sub_(share) if name in self._left else -share
