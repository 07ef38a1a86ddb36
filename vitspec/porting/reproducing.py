"""Stop a port whose model computes with a value that is in no checkpoint, and that is drawn anew with each build.

The value that the weights were trained with is then lost. Whatever stands in its place is the same on both sides of
a comparison, so no measurement of the outputs would show it.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from vitspec.checkpoints.sets import State
from vitspec.errors import VitspecError
from vitspec.locations import line_of
from vitspec.naming import some
from vitspec.numerics import Outputs, distance
from vitspec.porting.host import Host
from vitspec.porting.outside_tensors import Key, OutsideTensor, differ
from vitspec.porting.runs import images_for
from vitspec.porting.sides import Opened, Progress
from vitspec.tolerances import TOLERANCE
from vitspec.tracing.drawn_weights import Weights
from vitspec.workers.hosting import hosted

_OTHER_SEED = 32452843  # added to the seed
_MOST_NAMED = 4  # each costs a forward pass

Replacements = dict[str, dict[Key, Tensor]]  # for each tensor, other values for all of its uses


def check_reproducible(side: Opened, progress: Progress, state: State | None = None) -> list[str]:
    """Raise VitspecError unless another build of the model, on the same checkpoint, gives the same outputs.

    `state` is the checkpoint, if it is not the one that the side was opened with. Returns a warning for what could
    not be told. A model that is handed over with its weights needs no check: its owner computes with those tensors.
    """
    is_named = isinstance(side.request.target, str)
    if side.is_file or not (is_named or side.request.checkpoint):
        return []
    weights = side.weights if state is None else side.worker.call(Host.loaded, state, f"Cannot load {side.label}")
    is_loaded = is_named and side.origin is not None and state is None
    held = side.saved - side.unwritten if is_loaded else side.saved
    images = images_for(side)
    ours, outputs = side.worker.call(Host.outside_tensors, weights, held, images)
    if side.framework:  # a translation makes a tensor of each number in the code, such as an eps
        ours = {key: tensor for key, tensor in ours.items() if tensor.name or tensor.value.ndim}
    numbers = side.worker.call(Host.drawn_numbers) if is_named and not side.framework else []
    if not (ours or numbers):
        return []
    progress(f"Building {side.label} again, to see whether the values that no checkpoint holds come out the same")
    differing: Replacements = {}
    warnings: list[str] = []
    if is_named:
        theirs, other_outputs = _in_another_build(side, {name: weights[name] for name in held}, images, state)
        for key, tensor in ours.items():
            if key in theirs and differ(tensor.value, theirs[key].value):
                differing.setdefault(key[0], {})[key] = theirs[key].value
    else:
        differing, warnings = _drawn_by_its_class(side, ours)
    lost = []
    for replacements in differing.values():
        _, changed = side.worker.call(Host.outside_tensors, weights, held, images, replacements)
        error = distance(changed, outputs)
        if error > TOLERANCE:
            tensor = ours[next(iter(replacements))]
            name = f"`{tensor.name}`" if tensor.name else f"A tensor of shape {list(tensor.value.shape)}"
            lost.append(_moves(name, error) + line_of(tensor.location))
        if len(lost) == _MOST_NAMED:
            break
    if numbers and not lost:
        error = distance(other_outputs, outputs)
        if error > TOLERANCE:
            lost.append(_moves(some([f"`{name}`" for name in numbers]), error))
    if lost:
        raise _lost(side, lost, is_target=state is not None)
    return warnings


def _drawn_by_its_class(side: Opened, ours: Mapping[Key, OutsideTensor]) -> tuple[Replacements, list[str]]:
    """Make other values for the tensors that a built model's class draws at any size, and warn of those not known.

    Such a model cannot be built again, since the arguments of its constructor are not known.
    """
    is_drawn = side.worker.call(Host.drawn_by_class)
    generator = torch.Generator().manual_seed(0)
    differing: Replacements = {}
    unknown = []
    for key, tensor in ours.items():
        value = tensor.value
        if is_drawn.get(key[0]):
            shuffled = value.flatten()[torch.randperm(value.numel(), generator=generator)].view(value.shape)
            differing.setdefault(key[0], {})[key] = 2 * shuffled if value.is_floating_point() else shuffled
        elif key[0] not in is_drawn and value.is_floating_point() and value.numel() > 1:
            unknown.append(f"`{tensor.name}`" if tensor.name else f"the tensor at {tensor.location}")
    if not unknown:
        return differing, []
    return differing, [
        f"{side.origin} does not hold {some(dict.fromkeys(unknown))}. The values in the built model were taken, and it "
        "was not checked that every build gives those. To have that checked, name the model's file or factory."
    ]


def _in_another_build(
    side: Opened, held: Weights, images: Tensor, state: State | None
) -> tuple[dict[Key, OutsideTensor], Outputs]:
    """Build and run the model again, always in a new process, since a table may be drawn as its module is imported."""
    settings = side.request.settings
    settings = replace(settings, seed=settings.seed + _OTHER_SEED, in_process=False)
    request = replace(side.request, settings=settings)
    with hosted(Host(request, side.label), request.target, settings) as worker:
        weights = worker.call(Host.open_again, side.origin is not None, side.input_shape)
        if state is not None:
            weights = worker.call(Host.loaded, state, f"Cannot load {side.label}")
        return worker.call(Host.outside_tensors, weights | held, frozenset(held), images)


def _moves(name: str, error: float) -> str:
    return f"{name}, for which other values move the output by {error:.1e}."


def _lost(side: Opened, lost: list[str], is_target: bool) -> VitspecError:
    if is_target:
        holder = "the converted checkpoint cannot hold"
        result = "So that checkpoint would not give these outputs again."
    elif side.origin:
        holder, result = f"{side.origin} does not hold", "So the values that the weights were trained with are lost."
    else:
        holder, result = "its state_dict does not hold", "So no checkpoint gives these outputs again."
    lines = [f"The output of {side.request.name} depends on what {holder}, and each build makes anew:", *lost]
    lines.append(
        f"{result} Make each a Parameter or a persistent buffer, and save the model that still holds it; or compute "
        "it from a formula or from a generator with a fixed seed."
    )
    return VitspecError("\n".join(lines))
