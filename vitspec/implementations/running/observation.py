"""What can be seen of a built model without tracing it: whether it runs, what it calls, and its parameters."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from itertools import combinations, product
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from vitspec.config.settings import Settings
from vitspec.errors import VitspecError
from vitspec.frameworks.translation import Translation
from vitspec.implementations.access import Call, plain_call
from vitspec.implementations.layouts import InputShape
from vitspec.implementations.running.construction import BuiltModel
from vitspec.running.runner import Run, Runner, Session
from vitspec.torch_private import without_numbers
from vitspec.tracing.weights import ModelContents

Shape = tuple[int, ...]
Tile = tuple[int, int, int]  # the channels, height and width of a patch
Outcome = list[Shape] | Exception  # the shapes of the outputs, or the crash

_WIDEST_STEM = 32  # beyond this, strides that run side by side are being counted twice


class TorchCall(NamedTuple):
    """One finished call of a torch function."""

    name: str  # such as "softmax", "add_" or "__matmul__"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    @property
    def bare_name(self) -> str:
        return self.name.strip("_")

    @property
    def arguments(self) -> list[Any]:
        return [*self.args, *self.kwargs.values()]


class CallWatcher(TorchFunctionMode):
    """Shows `note` each call of a torch function while it is entered. The loader watches models in no other way.

    A trace would tell more. But it is of operators and not of the functions that the user wrote, and it needs a model
    that runs in float64.
    """

    def __init__(self, note: Callable[[TorchCall], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        self._note(TorchCall(getattr(func, "__name__", ""), args, kwargs, result))
        return result


class UsedTensors(CallWatcher):
    """Collects in `taken` the `id` of all that torch's functions are given."""

    def __init__(self) -> None:
        self.taken: set[int] = set()
        super().__init__(partial(_add_ids, self.taken))


def _add_ids(ids: set[int], call: TorchCall) -> None:
    if call.name == "__get__":  # which only reads a shape or a dtype
        return
    for argument in call.arguments:
        if isinstance(argument, list | tuple):
            ids.update(map(id, argument))
        else:
            ids.add(id(argument))


def run(
    made: BuiltModel,
    shape: InputShape,
    settings: Settings,
    seed: int = 0,
    batch: int = 2,
    watcher: AbstractContextManager[Any] | None = None,
) -> Outcome:
    """Make one forward pass that leaves the model as it was, but for lazy layers.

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


def parameter_shapes(model: nn.Module) -> list[Shape]:
    return [tuple(parameter.shape) for parameter in model.parameters() if not is_lazy(parameter)]


def axis_counts(model: nn.Module) -> Counter[int]:
    """Count how many axes of the parameters have each length.

    Other frameworks give heads and stacked blocks axes of their own, so there only the last one counts.
    """
    first = -1 if isinstance(model, Translation) else 0
    counts: Counter[int] = Counter()
    for shape in parameter_shapes(model):
        counts.update(length for length in shape[first:] if length > 1)
    return counts


def commonest_axis(model: nn.Module) -> int:
    """Return what is nearly always the model's width, since every branch reads from the stream and writes to it."""
    counts = axis_counts(model)
    return max(counts, key=lambda length: (counts[length], length), default=1)


def projects(model: nn.Module, pixels: int) -> bool:
    """Tell whether some parameter could map a patch of this many numbers to a token."""
    for shape in parameter_shapes(model):
        if len(shape) > 1 and pixels in map(math.prod, combinations(shape, len(shape) - 1)):
            return True
    return False


def reader(model: nn.Module) -> nn.Conv1d | nn.Conv2d | nn.Conv3d | None:
    """Return the convolution that is likeliest to read the input."""
    convolutions = [layer for layer in model.modules() if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d)]
    finished = [layer for layer in convolutions if layer.in_channels]  # a lazy one has none yet
    return min(finished, key=lambda layer: layer.in_channels, default=None)


def _layers(model: nn.Module) -> Iterator[nn.Module]:
    if isinstance(model, Translation):
        return model.convolutions()
    return model.modules()


def _strides(model: nn.Module) -> list[int]:
    """List the strides of the layers that shrink a map."""
    strides = []
    for layer in _layers(model):
        if isinstance(layer, nn.Conv2d | nn.MaxPool2d | nn.AvgPool2d):
            stride = layer.stride if isinstance(layer.stride, int) else layer.stride[0]
            if stride > 1:
                strides.append(stride)
    return strides


def has_stem(model: nn.Module) -> bool:
    """Tell whether the image is shrunk in several steps."""
    return len(_strides(model)) > 1


def tilings(model: nn.Module) -> list[Tile]:
    """List the patches that the parameters could be reading, likeliest first."""
    tile = _tile_of_a_layer(model)
    if tile:
        return [tile]
    fan_ins = _fan_ins(model)
    # The patch projection tends to come first; otherwise it is among the shapes that the blocks do not repeat.
    likeliest = dict.fromkeys([*fan_ins[:1], *sorted(fan_ins, key=fan_ins.count)])
    tiles = []
    for channel_counts in ((3, 1), (2, 4)):
        for fan_in, channels in product(likeliest, channel_counts):
            side = math.isqrt(fan_in // channels)
            if side > 1 and channels * side**2 == fan_in:
                tiles.append((channels, side, side))
    return tiles


def _tile_of_a_layer(model: nn.Module) -> Tile | None:
    """Read the patch off a convolution that cuts the input, off a stem, or off a chain of sliding windows."""
    sliding = []
    for layer in model.modules():
        if isinstance(layer, nn.Conv3d):
            if layer.stride == layer.kernel_size and layer.in_channels < layer.out_channels:
                return layer.in_channels, layer.stride[1], layer.stride[2]
        elif isinstance(layer, nn.Unfold) and layer.stride != layer.kernel_size:
            sliding.append(layer.stride)
    square = [stride for stride in sliding if isinstance(stride, int)]
    if len(sliding) > 1 and square == sliding:
        return 3, math.prod(square), math.prod(square)

    convolutions = [layer for layer in _layers(model) if isinstance(layer, nn.Conv2d) and not is_lazy(layer.weight)]
    first = min(convolutions, key=lambda layer: layer.in_channels, default=None)
    if first is None or first.in_channels >= commonest_axis(model):
        return None
    if has_stem(model):
        side = min(math.prod(_strides(model)), _WIDEST_STEM)
        return first.in_channels, side, side
    if first.stride == first.kernel_size != (1, 1):
        return first.in_channels, first.stride[0], first.stride[1]
    return None


def _fan_ins(model: nn.Module) -> list[int]:
    """List the input sizes of all that may write to the stream: linear layers first, then any matrix."""
    width = commonest_axis(model)
    fan_ins = []
    for layer in model.modules():
        if isinstance(layer, nn.Linear) and layer.out_features == width:
            fan_ins.append(layer.in_features)
    for shape in parameter_shapes(model):
        if len(shape) > 1 and shape[0] > 1 and width in shape:
            fan_ins.append(math.prod(shape) // width)
    return fan_ins
