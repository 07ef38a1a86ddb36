"""One run of the model as its constructor builds it when it is given nothing."""

import re
from dataclasses import dataclass, replace

import torch

from vitspec.errors import OverLimit, VitspecError
from vitspec.implementations.arguments.blueprint import REQUIRED
from vitspec.implementations.arguments.held import Held
from vitspec.implementations.arguments.roles import IMAGE, STRUCTURE, Role
from vitspec.implementations.implementation import Declared
from vitspec.implementations.running.construction import BYTES_PER_PARAMETER, Refusal
from vitspec.implementations.running.observation import Takings
from vitspec.measuring.builds import Builds, LeftOut
from vitspec.measuring.threads import suitable_threads
from vitspec.outcome import Crash
from vitspec.recovery.measurements import Tiles

BYTES_AT_REST = 16  # for each parameter: float32, a constructor's temporary copies, and room for the activations
BYTES_PER_PAIR = 256  # of tokens: 16 heads, and four float32 tensors from the scores to the weights
MOST_FLOPS = 3e11  # a few seconds on two cores. ViT-L/16 at 224 pixels takes 1.2e11
_FINEST_PATCH, _USUAL_IMAGE = (4, 4), (224, 224)  # supposed where they are not known


@dataclass(frozen=True)
class DefaultRun:
    case: str
    shapes: dict[str, tuple[int, ...]]  # of the outputs, for one image
    classes: Declared | None
    is_finite: bool
    skipped: tuple[str, ...]  # the blocks of which no operator takes any parameter, though others of their kind run


def default_run(builds: Builds) -> DefaultRun:
    """Raises Crash, or LeftOut with the reason. What a quick build shows to be wrong, a true one must show too."""
    implementation = builds.implementation
    plan, slots = implementation.plan, implementation.plan.blueprint.slots()
    if not implementation.resizable or builds.model.settings.is_option_case:
        raise LeftOut("")
    sizes = [slots[path] for path, role in plan.varied.items() if role is not Role.DROPOUT]
    if any(slot.default is REQUIRED or slot.supplied for slot in sizes):
        raise LeftOut("")  # it has no size of its own
    is_doubtful = (
        any(slot.default is None and slot.named for slot in sizes)  # it may have to be given
        or any(role in STRUCTURE for path, role in plan.roles.items() if path in plan.given)
        or builds.model.settings.input_shape is not None
        or (plan.has({Role.TOKEN_COUNT}) and not plan.has(IMAGE))  # which leaves the image open
    )
    with suitable_threads(is_small=False):
        try:
            if (run := _run(builds, quick=True)).is_finite:
                return run
        except Crash as crash:
            if is_doubtful:
                raise LeftOut(
                    _left_out(f"they may need further arguments, or not suit the given ones. {crash}")
                ) from None
        return _run(builds, quick=False)


def _left_out(why: str) -> str:
    return f"The run at the constructor's default sizes was left out: {why}"


def _run(builds: Builds, quick: bool) -> DefaultRun:
    settings = builds.model.settings
    tokens = _tokens(builds, _supposed(builds).image or _USUAL_IMAGE)
    by_memory, by_work = settings.memory_limit * 1e9 / BYTES_AT_REST, MOST_FLOPS / (2 * tokens)
    too_big = _left_out(f"it would not keep to the memory limit of {settings.memory_limit:g} GB.")
    too_slow = _left_out(f"it would take more than {MOST_FLOPS / 1e9:g} GFLOPs.")
    try:
        within = replace(settings, memory_limit=min(by_memory, by_work) * BYTES_PER_PARAMETER / 1e9)
        model = builds.case_of(builds.implementation.at_defaults(within, quick))
        if 2 * BYTES_PER_PAIR * _tokens(builds, model.built.input_shape[1:]) ** 2 > settings.memory_limit * 1e9:
            raise LeftOut(too_big)
        images = model.images(1).to(model.like)
        with model.running(None, "with its default arguments"), torch.no_grad(), Takings() as takings:
            outputs = model.call(images)
    except Refusal as refusal:
        raise Crash(refusal.error, "when it is built with its default arguments", refusal.call) from None
    except OverLimit:
        raise LeftOut(too_big if by_memory < by_work else too_slow) from None
    except VitspecError as error:
        raise LeftOut(_left_out(str(error))) from None
    parameters = dict(model.built.model.named_parameters())
    blocks = {name: found[0] for name in parameters if (found := re.match(r".*?\.\d+(?=\.)", name))}
    taken = [name for name in blocks if id(parameters[name]) in takings.taken]
    run, kinds = {blocks[name] for name in taken}, set(map(_kind, taken))
    skipped = dict.fromkeys(block for name, block in blocks.items() if block not in run and _kind(name) in kinds)
    return DefaultRun(
        model.built.call,
        {name: tuple(one.shape) for name, one in outputs.items()},
        model.built.declared.get("classes"),
        all(bool(one.isfinite().all()) for one in outputs.values()),
        tuple(skipped),
    )


def _supposed(builds: Builds) -> Held:
    """The default sizes, even those behind **kwargs, which are good enough for an estimate."""
    plan, held = builds.implementation.plan, Held()
    slots = plan.blueprint.slots()
    for path, role in plan.roles.items():
        if (value := plan.given.get(path, slots[path].default)) is not None and value is not REQUIRED:
            held = held.with_argument(role, value)
    return held


def _tokens(builds: Builds, image: tuple[int, ...]) -> int:
    tiles = next(iter(builds.model.recovery.measured(Tiles)), None)
    patch = _supposed(builds).patch or (tiles.size if tiles else _FINEST_PATCH)
    image, patch = (1, *image)[-2:], (1, *patch)[-2:]  # of one frame
    return max(image[0] // patch[0] * (image[1] // patch[1]), 1)


def _kind(name: str) -> str:
    return re.sub(r"\d+(?=\.)", "N", name, count=1)
