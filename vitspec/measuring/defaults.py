"""One run of the model as its constructor builds it when it is given nothing."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from vitspec.config.settings import Settings
from vitspec.errors import OverLimit, VitspecError
from vitspec.implementations.arguments.held import FixedSizes
from vitspec.implementations.arguments.roles import IMAGE, STRUCTURE, Role
from vitspec.implementations.arguments.signature import REQUIRED
from vitspec.implementations.implementation import Declared
from vitspec.implementations.running.construction import BYTES_PER_PARAMETER, ConstructorRefusal
from vitspec.implementations.running.observation import UsedTensors
from vitspec.measuring.builds import Builds
from vitspec.measuring.case import ModelCase
from vitspec.measuring.large_batch import FLOPS_PER_SECOND, on_shapes_alone
from vitspec.measuring.threads import suitable_threads
from vitspec.outcome import Crash, NotApplicable, Unverified
from vitspec.recovery.measurements import Tiles
from vitspec.running.runner import Run

BYTES_AT_REST = 16  # for each parameter: float32, a constructor's temporary copies, and room for the activations
BYTES_PER_PAIR = 256  # of tokens: 16 heads, and four float32 tensors from the scores to the weights
MOST_FLOPS = 3e11  # a few seconds on two cores. ViT-L/16 at 224 pixels takes 1.2e11
_NO_MODEL = "Its default sizes make no model without further arguments, or do not suit the given ones."
_FINEST_PATCH, _USUAL_IMAGE = (4, 4), (224, 224)  # supposed where they are not known


@dataclass(frozen=True)
class DefaultRun:
    case: str
    shapes: dict[str, tuple[int, ...]]  # of the outputs, for one image
    classes: Declared | None
    is_finite: bool | None  # None if the model is so large that it was run on shapes alone
    skipped: tuple[str, ...]  # the blocks of which no operator takes any parameter, though others of their kind run


def default_run(builds: Builds) -> DefaultRun:
    """Build the model at its default sizes, and run one image.

    Raise Crash, NotApplicable if there is no such model, or Unverified if it cannot be run within the limits.
    """
    implementation = builds.implementation
    plan, slots = implementation.plan, implementation.plan.signature.slots()
    if not implementation.resizable or builds.model.settings.is_variation:
        raise NotApplicable("It has no other sizes than those that it was judged at.")
    sizes = [slots[path] for path, role in plan.varied.items() if role is not Role.DROPOUT]
    if any(slot.default is REQUIRED or slot.supplied for slot in sizes):
        raise NotApplicable("Its constructor has no default sizes.")
    is_doubtful = (
        any(slot.default is None and slot.named for slot in sizes)  # it may have to be given
        or any(role in STRUCTURE for path, role in plan.roles.items() if path in plan.given)
        or builds.model.settings.input_shape is not None
        or (plan.has({Role.TOKEN_COUNT}) and not plan.has(IMAGE))  # which leaves the image open
    )
    try:
        with suitable_threads(is_small=False):
            return _least_costly(builds, is_doubtful)
    except Crash as crash:
        if is_doubtful:
            raise NotApplicable(f"{_NO_MODEL} {crash}") from None
        raise
    except VitspecError as error:
        raise Unverified(f"The model could not be run at its default sizes. {error}") from None


def _least_costly(builds: Builds, is_doubtful: bool) -> DefaultRun:
    """Try a quick build first, and a true one if that shows anything wrong. One too large for both runs on shapes."""
    try:
        try:
            run = _on_numbers(builds, MOST_FLOPS, quick=True)
            if run.is_finite:
                return run
        except Crash:
            if is_doubtful:
                raise
        return _on_numbers(builds, MOST_FLOPS, quick=False)
    except OverLimit:
        return _beyond_the_limits(builds, is_doubtful)


def _beyond_the_limits(builds: Builds, is_doubtful: bool) -> DefaultRun:
    """Run on shapes alone. If that raises, the model crashes or needs a number, and only a true run tells which."""
    settings, crash = builds.model.settings, None
    with suppress(VitspecError, Unverified):  # no input runs on shapes alone, or torch lacks an operator for that
        model = _built(builds, settings, quick=True, hollow=True)
        try:
            listed = on_shapes_alone(model, 1)
            return _seen(model, listed.shapes, listed.taken, is_finite=None)
        except Crash as raised:
            crash = raised
    if is_doubtful:
        raise NotApplicable(_NO_MODEL)
    try:
        return _on_numbers(builds, settings.time_limit * FLOPS_PER_SECOND, quick=True)
    except OverLimit as error:
        if crash is None:
            raise
        reason = f"A run at the default sizes must tell whether this is a fault. {error} {crash}"
        raise Unverified(reason, crash.location) from None


def _on_numbers(builds: Builds, most_flops: float, quick: bool) -> DefaultRun:
    """Run one image, or raise OverLimit if that would take more than `most_flops`, or than the memory limit."""
    settings = builds.model.settings
    too_large = OverLimit("It would not keep to the limits. Raise --vit-time-limit and --vit-memory-limit.")
    tokens = _tokens(builds, _supposed(builds).image or _USUAL_IMAGE)
    most_parameters = min(settings.memory_limit * 1e9 / BYTES_AT_REST, most_flops / (2 * tokens))
    try:
        model = _built(builds, replace(settings, memory_limit=most_parameters * BYTES_PER_PARAMETER / 1e9), quick)
    except OverLimit:
        raise too_large from None
    if 2 * BYTES_PER_PAIR * _tokens(builds, model.built.input_shape[1:]) ** 2 > settings.memory_limit * 1e9:
        raise too_large
    with model.session(Run(model.images(1), "with its default arguments", grad=False)) as session:
        images = session.images()
        with UsedTensors() as used:
            outputs = session.call(images)
    is_finite = all(bool(output.isfinite().all()) for output in outputs.values())
    return _seen(model, {name: output.shape for name, output in outputs.items()}, used.taken, is_finite)


def _built(builds: Builds, limits: Settings, quick: bool, hollow: bool = False) -> ModelCase:
    try:
        return builds.case_of(builds.implementation.at_defaults(limits, quick, hollow))
    except ConstructorRefusal as refusal:
        raise Crash(refusal.error, "when it is built with its default arguments", refusal.call) from None


def _seen(model: ModelCase, shapes: dict[str, torch.Size], taken_ids: set[int], is_finite: bool | None) -> DefaultRun:
    return DefaultRun(
        case=model.built.call,
        shapes={name: tuple(shape) for name, shape in shapes.items()},
        classes=model.built.declared.get("classes"),
        is_finite=is_finite,
        skipped=_skipped_blocks(model, taken_ids),
    )


def _skipped_blocks(model: ModelCase, taken_ids: set[int]) -> tuple[str, ...]:
    """List the numbered modules, such as `blocks.11`, of which no parameter is taken, though those of others are."""
    blocks, called, kinds = {}, set(), set()
    for name, parameter in model.built.model.named_parameters():
        numbered = re.match(r".*?\.\d+(?=\.)", name)
        if numbered:
            blocks[name] = numbered[0]
            if id(parameter) in taken_ids:
                called.add(numbered[0])
                kinds.add(_kind(name))
    skipped = [block for name, block in blocks.items() if block not in called and _kind(name) in kinds]
    return tuple(dict.fromkeys(skipped))


def _supposed(builds: Builds) -> FixedSizes:
    """Return the default sizes, even those behind **kwargs, which are good enough for an estimate."""
    plan, held = builds.implementation.plan, FixedSizes()
    slots = plan.signature.slots()
    for path, role in plan.roles.items():
        value = plan.given.get(path, slots[path].default)
        if value is not None and value is not REQUIRED:
            held = held.with_argument(role, value)
    return held


def _tokens(builds: Builds, image: tuple[int, ...]) -> int:
    """Estimate how many tokens the default patch size makes of an image."""
    tiles = builds.model.recovery.measured(Tiles)
    patch = _supposed(builds).patch or (tiles[0].size if tiles else _FINEST_PATCH)
    image, patch = (1, *image)[-2:], (1, *patch)[-2:]  # of one frame
    return max(image[0] // patch[0] * (image[1] // patch[1]), 1)


def _kind(name: str) -> str:
    """Put N for the block's number in a parameter's name."""
    return re.sub(r"\d+(?=\.)", "N", name, count=1)
