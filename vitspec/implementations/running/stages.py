"""Watch a forward pass for the grids of its stages, and choose an image for a windowed model that takes any."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vitspec.config.settings import Settings
from vitspec.implementations.arguments.family_names import is_window
from vitspec.implementations.arguments.vocabulary import is_whole
from vitspec.implementations.layouts import InputShape
from vitspec.implementations.running.construction import Made
from vitspec.implementations.running.observation import Shape, run

Step = tuple[str, Shape]  # a torch function, and the shape of its result

_BATCH = 2
ATTENDING = ("softmax", "scaled_dot_product_attention", "multi_head_attention_forward")
_PRODUCTS = ("matmul", "bmm", "baddbmm", "einsum")


class _Steps(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple) and result else result
        if isinstance(first, Tensor):
            name = getattr(func, "__name__", "").strip("_")
            heads = args[4:5] if name == "multi_head_attention_forward" else ()  # which its result does not show
            self.steps.append((name, (*heads, *first.shape)))
        return result


def steps_of(made: Made, shape: InputShape, settings: Settings) -> list[Step] | None:
    """None if the model crashes."""
    watch = _Steps()
    outcome = run(made, shape, settings, settings.seed, _BATCH, watch)
    return None if isinstance(outcome, Exception) else [*watch.steps, *(("output", each) for each in outcome)]


def attention_steps(steps: list[Step]) -> list[Step]:
    """Those that may be part of an attention. A softmax over classes is not."""
    return [(name, shape) for name, shape in steps if name in (*ATTENDING, *_PRODUCTS) and len(shape) > 2]


def first_stride(made: Made, shape: InputShape, settings: Settings) -> int | None:
    """The pixels from one token of the first stage to the next, to the nearest power of two."""
    counts = _token_counts(steps_of(made, shape, settings) or [], ("layer_norm", "linear"))
    tokens = next((count for count in counts if count > 1), None)
    return 2 ** max(round(math.log2(shape[-2] * shape[-1] / tokens) / 2), 0) if tokens else None


def own_window(model: nn.Module) -> int | None:
    """The longest side of a window that any layer remembers."""
    values = (value for module in model.modules() for name, value in vars(module).items() if _is_window(name, value))
    return max((side for value in values for side in ([value] if is_whole(value) else value)), default=None)


def windowed_image(made: Made, shape: InputShape, window: int, settings: Settings) -> InputShape | None:
    """The smallest image with two windows a side in the first two stages, and several tokens in the last."""
    stride = first_stride(made, shape, settings)
    fallback = None
    for rows, columns in _grids(window) if stride else ():
        assert stride is not None
        if (steps := steps_of(made, other := (shape[0], rows * stride, columns * stride), settings)) is not None:
            if min(_token_counts(steps, ("layer_norm",)), default=2) > 1:
                return other
            fallback = fallback or other
    return fallback


def _is_window(name: str, value: Any) -> bool:
    is_size = is_whole(value) or (isinstance(value, tuple | list) and all(map(is_whole, value)))
    return is_size and is_window(name, value)


def _grids(window: int) -> Iterator[tuple[int, int]]:
    """Oblong and not dividing first."""
    for side in (2 * window, 4 * window, 8 * window):
        if side < max(4 * window, 32):
            yield from ((side + 1, side + 3), (side + 2, side + 4))
        if side > 2 * window:
            yield side, side


def _token_counts(steps: list[Step], names: tuple[str, ...]) -> list[int]:
    """For one image, in each of these functions up to the last attention."""
    end = max((place for place, (name, _) in enumerate(steps) if name in ATTENDING), default=len(steps))
    return [math.prod(shape[:-1]) // _BATCH for name, shape in steps[:end] if name in names]
