"""Watch a forward pass for the grids of its stages, and choose an image for a windowed model that takes any."""

import math
from collections.abc import Iterator

from torch import Tensor, nn

from vitspec.config.settings import Settings
from vitspec.implementations.arguments.family_readings import is_window
from vitspec.implementations.arguments.vocabulary import are_whole, is_whole
from vitspec.implementations.layouts import InputShape
from vitspec.implementations.running.construction import BuiltModel
from vitspec.implementations.running.observation import CallWatcher, Shape, TorchCall, run

Step = tuple[str, Shape]  # a torch function, and the shape of its result

OUTPUT = "output"  # in place of a function, for each tensor that the model returns
_BATCH = 2
ATTENDING = ("softmax", "scaled_dot_product_attention", "multi_head_attention_forward")
_PRODUCTS = ("matmul", "bmm", "baddbmm", "einsum")


def steps_of(made: BuiltModel, shape: InputShape, settings: Settings) -> list[Step] | None:
    """List the torch functions of a forward pass, and last its outputs. Return None if the model crashes."""
    steps: list[Step] = []

    def note(call: TorchCall) -> None:
        result = call.result
        if isinstance(result, tuple) and result:
            result = result[0]
        if not isinstance(result, Tensor):
            return
        if call.name == "multi_head_attention_forward":  # whose result does not show the heads
            steps.append((call.name, (*call.args[4:5], *result.shape)))
        else:
            steps.append((call.bare_name, tuple(result.shape)))

    outcome = run(made, shape, settings, settings.seed, _BATCH, CallWatcher(note))
    if isinstance(outcome, Exception):
        return None
    return steps + [(OUTPUT, output) for output in outcome]


def attention_steps(steps: list[Step]) -> list[Step]:
    """Pick the steps that may be part of an attention. A softmax over classes is not."""
    return [(name, shape) for name, shape in steps if name in (*ATTENDING, *_PRODUCTS) and len(shape) > 2]


def first_stride(made: BuiltModel, shape: InputShape, settings: Settings) -> int | None:
    """Measure the pixels from one token of the first stage to the next, to the nearest power of two."""
    steps = steps_of(made, shape, settings) or []
    for tokens in _token_counts(steps, ("layer_norm", "linear")):
        if tokens > 1:
            pixels_per_token = shape[-2] * shape[-1] / tokens
            return 2 ** max(round(math.log2(pixels_per_token) / 2), 0)
    return None


def own_window(model: nn.Module) -> int | None:
    """Return the longest side of a window that any layer remembers."""
    sides = []
    for module in model.modules():
        for name, value in vars(module).items():
            if is_whole(value) and is_window(name, value):
                sides.append(value)
            elif are_whole(value) and is_window(name, value):
                sides.extend(value)
    return max(sides, default=None)


def windowed_image(made: BuiltModel, shape: InputShape, window: int, settings: Settings) -> InputShape | None:
    """Find the smallest image with two windows a side in the first two stages, and several tokens in the last.

    Failing that, return the first of those tried that the model takes.
    """
    stride = first_stride(made, shape, settings)
    if not stride:
        return None
    fallback = None
    for rows, columns in _grids(window):
        image = shape[0], rows * stride, columns * stride
        steps = steps_of(made, image, settings)
        if steps is None:
            continue
        if min(_token_counts(steps, ("layer_norm",)), default=2) > 1:
            return image
        fallback = fallback or image
    return fallback


def _grids(window: int) -> Iterator[tuple[int, int]]:
    """Yield growing grids, and of each size those first that are oblong and do not divide into windows."""
    for side in (2 * window, 4 * window, 8 * window):
        if side < max(4 * window, 32):
            yield side + 1, side + 3
            yield side + 2, side + 4
        if side > 2 * window:
            yield side, side


def _token_counts(steps: list[Step], names: tuple[str, ...]) -> list[int]:
    """Count the tokens of one image in each call of these functions, up to the last attention."""
    end = max((place for place, (name, _) in enumerate(steps) if name in ATTENDING), default=len(steps))
    return [math.prod(shape[:-1]) // _BATCH for name, shape in steps[:end] if name in names]
