"""Run the model and the reference, forwards and backwards, on weights and images that recovery never saw."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from vitspec.measuring.case import ModelCase, Outputs
from vitspec.outcome import Crash, Unverified
from vitspec.recovery.outputs import Binding, with_head_means
from vitspec.recovery.views import noise, relative_error
from vitspec.reference.assembly import AssembledViT
from vitspec.results import TOLERANCE, AttentionMaps, StageReport
from vitspec.tracing.graph import Trace
from vitspec.tracing.promotion import Float64
from vitspec.tracing.replay import replay
from vitspec.tracing.weights import Weights

FRESH = 7919  # added to the seed


@dataclass(frozen=True)
class Verification:
    connected: frozenset[str]  # the tensors that get a gradient
    pull: Tensor | None  # [H, W]: the size of the gradient at each pixel
    crash: Crash | None  # in the backward pass
    stages: tuple[StageReport, ...] = ()  # empty if there is no reference to compare with
    gradients: Mapping[str, float] = field(default_factory=dict)  # the error for "the input" and for each tensor
    maps: AttentionMaps | None = None


def verification(model: ModelCase) -> Verification:
    recovery = model.recovery
    weights = model.contents.draw(model.seed + FRESH)
    images = model.images(model.batch, salt=2)
    directions = random_directions(model, len(images))
    outputs, gradients, crash = gradient_pass(model, weights, images, directions)
    pulled = gradients.pop("the input", None)
    seen = Verification(frozenset(gradients), None if pulled is None else pulled.abs().sum((0, 1)), crash)
    if recovery.architecture is None:
        return seen
    reference = model.reference(weights)
    expected, bound = _reference_pass(model, reference, images.requires_grad_(), directions)
    stages, maps = compare_stages(model, model_stages(model, weights, images[:1].detach()), expected)
    for name, binding in recovery.outputs.items():
        error = relative_error(outputs[name], bound[name])
        label = binding.stage if binding.is_readout else f"output `{name}`"
        shape = tuple(model.trace.outputs[name].tensor.shape)
        stages.append(StageReport(label, shape, error, model.trace.outputs[name].location))
    assert images.grad is not None
    errors = {"the input": relative_error(images.grad * 0 if pulled is None else pulled, images.grad)}
    errors |= _parameter_errors(model, reference, weights, gradients)
    return replace(seen, stages=tuple(stages), gradients=errors, maps=maps)


def bound_outputs(bindings: Mapping[str, Binding], stages: Mapping[str, Tensor]) -> Outputs:
    """The reference's stages, laid out as the model's outputs, by image."""
    stages = with_head_means(stages, bindings)
    return {name: stages[binding.stage].flatten(1)[:, binding.index] for name, binding in bindings.items()}


def model_stages(model: ModelCase, weights: Mapping[str, Tensor], image: Tensor) -> Outputs:
    """The model's own operators, run again on other weights and one other image."""
    trace: Trace = model.trace
    views = model.recovery.stages
    values = list(dict.fromkeys(value for view in views.values() for value in view.values))
    given = {trace.image: image} | {value: weights[name] for name, value in trace.named.items()}
    tensors = dict(zip(values, replay(values, given), strict=True))
    return {name: view.read([tensors[value] for value in view.values]) for name, view in views.items()}


def compare_stages(
    model: ModelCase, actual: Outputs, expected: Outputs
) -> tuple[list[StageReport], AttentionMaps | None]:
    reports, maps = [], None
    for name in (name for name in expected if name in actual):
        error = relative_error(actual[name], expected[name][0])
        reports.append(StageReport(name, (1, *actual[name].shape), error, model.recovery.stages[name].location))
        if maps is None and name.endswith(".maps") and error > TOLERANCE:
            head = int((actual[name] - expected[name][0]).abs().amax((1, 2)).argmax())
            maps = AttentionMaps(name, actual[name][head].tolist(), expected[name][0, head].tolist())
    return reports, maps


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
            _projection(bound, {name: one[start : start + step] for name, one in directions.items()}).backward()
        stages = {name: stage.detach() for name, stage in stages.items()} if start == 0 else {}
        parts.insert(0, bound)
    return stages, {name: torch.cat([part[name].detach() for part in parts]) for name in parts[0]}


def _projection(outputs: Outputs, directions: Outputs) -> Tensor:
    return torch.stack([(output * directions[name]).sum() for name, output in outputs.items()]).sum()


def random_directions(model: ModelCase, count: int) -> Outputs:
    """Zero for a hidden state or an attention map that is returned detached, as it may be for plotting."""
    trace, bindings = model.trace, model.recovery.outputs
    for_show = {name for name in trace.detached if name in bindings and not bindings[name].is_readout}
    singles = enumerate(trace.outputs.items())
    return {name: noise((count, *one.tensor.shape), number) * (name not in for_show) for number, (name, one) in singles}


def gradient_pass(
    model: ModelCase, weights: Weights, images: Tensor, directions: Outputs, eval_modules: Collection[str] | None = None
) -> tuple[Outputs, Outputs, Crash | None]:
    """The model's outputs, the gradients of their projection on `directions`, and any crash on the way back."""
    given, outputs, gradients = images.clone().requires_grad_(), None, {}
    try:
        # The backward pass runs inside the mode too, since a checkpointed block runs forwards again there.
        with model.running(weights, "in the backward pass", eval_modules), Float64().running():
            returned = model.call(given)
            try:
                outputs = model.by_image(returned, len(images))
            except Unverified as unverified:
                problem = unverified
            else:
                total = _projection(outputs, directions)
                if total.requires_grad:
                    total.backward()
                held = model.contents.tensors | {"the input": given}
                gradients = {name: one.grad for name, one in held.items() if one.is_leaf and one.grad is not None}
    except Crash as crash:
        if outputs is None:
            raise Unverified("The model does not run on a batch.", crash.location, "shape.output") from None
        return {name: output.detach() for name, output in outputs.items()}, {}, crash
    if outputs is None:
        raise problem
    return {name: output.detach() for name, output in outputs.items()}, gradients, None


def _parameter_errors(
    model: ModelCase, reference: AssembledViT, weights: Weights, gradients: Outputs
) -> dict[str, float]:
    """Carry the reference's gradients back through the weight map, and take them off the model's, which are used up."""
    largest, trainable, mapped = 1e-300, model.contents.trainable, []
    for role, parameter in reference.named_parameters():
        source = model.recovery.weights.get(role)
        names = sorted(source.names & trainable) if source else []
        if source is None or not names or parameter.grad is None:
            continue
        leaves = {name: weights[name].detach().requires_grad_() for name in names}
        with torch.enable_grad():
            shares = torch.autograd.grad(source.read(weights | leaves), list(leaves.values()), parameter.grad)
        parameter.grad = None
        for name, share in zip(names, shares, strict=True):
            largest = max(largest, float(share.abs().max()))
            gradients[name] = gradients[name].sub_(share) if name in gradients else -share
        mapped += names
    return {
        name: float(gradients[name].abs().max().nan_to_num(float("inf"))) / largest for name in dict.fromkeys(mapped)
    }
