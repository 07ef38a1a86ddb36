"""What can be seen of a built model without tracing it: whether it runs, and the shapes of its parameters."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from itertools import combinations
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from vitspec.config.settings import Settings
from vitspec.errors import VitspecError
from vitspec.frameworks.translation import Translation
from vitspec.implementations.access import Call, plain_call
from vitspec.implementations.layouts import InputShape
from vitspec.implementations.running.construction import Made
from vitspec.running.runner import Run, Runner, Session
from vitspec.torch_private import without_numbers
from vitspec.tracing.weights import ModelContents
from vitspec.tracing.weights import is_unfinished as is_unfinished

Shape = tuple[int, ...]
Outcome = list[Shape] | Exception  # the shapes of the outputs, or the crash

_WIDEST_STEM = 32  # beyond this, strides that run side by side are being counted twice


class Takings(TorchFunctionMode):
    """Notes the `id` of all that torch's functions are given."""

    def __init__(self) -> None:
        super().__init__()
        self.taken: set[int] = set()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") != "__get__":  # which only reads a shape or a dtype
            for argument in (*args, *(kwargs or {}).values()):
                self.taken.update(map(id, argument if isinstance(argument, list | tuple) else [argument]))
        return func(*args, **(kwargs or {}))


def run(
    made: Made,
    shape: InputShape,
    settings: Settings,
    seed: int = 0,
    batch: int = 2,
    watcher: AbstractContextManager[Any] | None = None,
) -> Outcome:
    """One forward pass that leaves the model as it was, but for lazy layers.

    It is of two images by default, because a stray squeeze() breaks a batch of one at every size. `watcher` is
    entered around the call alone.
    """
    images = torch.rand(batch, *shape, generator=torch.Generator().manual_seed(seed % 2**63), device="cpu")
    try:
        with first_look(made.model, settings, images, seed, made.forward) as session, ExitStack() as stack:
            given = session.images()
            if made.is_hollow:
                given = stack.enter_context(without_numbers(given.shape, given))
            if watcher is not None:
                stack.enter_context(watcher)
            outputs = session.call(given)
    except VitspecError:
        raise
    except Exception as error:
        return error
    return [tuple(tensor.shape) for tensor in outputs.values()]


def first_look(
    model: nn.Module, settings: Settings, images: torch.Tensor, seed: int = 0, forward: Call = plain_call
) -> AbstractContextManager[Session]:
    """Open a session without gradients on a model as it was built, whose lazy layers may not be finished yet."""
    runner = Runner(ModelContents(model, forward), settings, seed)
    return runner.session(Run(images, grad=False, is_first_look=True), f"the forward pass of {type(model).__name__}")


def shapes(model: nn.Module) -> list[Shape]:
    return [tuple(each.shape) for each in model.parameters() if not is_lazy(each)]


def fingerprint(model: nn.Module) -> tuple[Any, ...]:
    """Differs between two builds if an argument had any effect on the model."""
    numbers = [value for module in model.modules() for value in vars(module).values() if isinstance(value, int | float)]
    return shapes(model), numbers


def axis_counts(model: nn.Module) -> Counter[int]:
    """Other frameworks give heads and stacked blocks axes of their own, so there only the last one counts."""
    first = -1 if isinstance(model, Translation) else 0
    return Counter(length for shape in shapes(model) for length in shape[first:] if length > 1)


def commonest_axis(model: nn.Module) -> int:
    """The model's width, nearly always: every branch reads from the stream and writes to it."""
    return max(axis_counts(model).items(), key=lambda pair: (pair[1], pair[0]), default=(1, 0))[0]


def projects(model: nn.Module, pixels: int) -> bool:
    """Whether some parameter could map a patch of this many numbers to a token."""
    return any(pixels in map(math.prod, combinations(shape, len(shape) - 1)) for shape in shapes(model) if shape[1:])


def _layers(model: nn.Module) -> Iterator[nn.Module]:
    return model.convolutions() if isinstance(model, Translation) else model.modules()


def _strides(model: nn.Module) -> list[int]:
    strides = [each.stride for each in _layers(model) if isinstance(each, nn.Conv2d | nn.MaxPool2d | nn.AvgPool2d)]
    return [step for stride in strides if (step := stride if isinstance(stride, int) else stride[0]) > 1]


def has_stem(model: nn.Module) -> bool:
    """Whether the image is shrunk in several steps."""
    return len(_strides(model)) > 1


def tilings(model: nn.Module) -> list[tuple[int, int, int]]:
    """The channels, height and width of the patches that the parameters could be reading, likeliest first."""
    for each in model.modules():
        if isinstance(each, nn.Conv3d) and each.stride == each.kernel_size and each.in_channels < each.out_channels:
            return [(each.in_channels, each.stride[1], each.stride[2])]
    sliding = [
        each.stride for each in model.modules() if isinstance(each, nn.Unfold) and each.stride != each.kernel_size
    ]
    if len(sliding) > 1 and all(isinstance(stride, int) for stride in sliding):
        return [(3, side := math.prod(one for one in sliding if isinstance(one, int)), side)]
    convolutions = [each for each in _layers(model) if isinstance(each, nn.Conv2d) and not is_lazy(each.weight)]
    if convolutions and (first := min(convolutions, key=lambda each: each.in_channels)).in_channels < commonest_axis(
        model
    ):
        if has_stem(model):
            side = min(math.prod(_strides(model)), _WIDEST_STEM)
            return [(first.in_channels, side, side)]
        if first.stride == first.kernel_size != (1, 1):
            return [(first.in_channels, first.stride[0], first.stride[1])]
    stream = commonest_axis(model)
    linears = [each for each in model.modules() if isinstance(each, nn.Linear) and each.out_features == stream]
    fan_ins = [each.in_features for each in linears]
    fan_ins += [math.prod(shape) // stream for shape in shapes(model) if shape[1:] and shape[0] > 1 and stream in shape]
    # The patch projection tends to come first; otherwise it is among the shapes that the blocks do not repeat.
    rarest = sorted(dict.fromkeys(fan_ins), key=lambda fan_in: fan_ins.count(fan_in) * (fan_in != fan_ins[0]))
    return [
        (channels, side, side)
        for group in ((3, 1), (2, 4))
        for fan_in in rarest
        for channels in group
        if (side := math.isqrt(fan_in // channels)) > 1 and channels * side**2 == fan_in
    ]
