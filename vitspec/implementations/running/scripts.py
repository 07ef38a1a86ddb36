"""Tell a script that trains when it is imported from one that hangs, and find the statement to guard."""

import ast
import linecache
from collections.abc import Iterable
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from vitspec.locations import is_installed, is_users, locate, place_in_words
from vitspec.results import Location

Frames = Iterable[tuple[FrameType, int]]  # from the inside out


def statement_to_guard(frames: Frames) -> Location | None:
    """The top-level statement that is running, in the innermost of the project's modules that is being imported."""
    for frame, line in frames:
        file = frame.f_code.co_filename
        if frame.f_code.co_name == "<module>" and is_users(file) and not is_installed(file):
            try:
                starts = [node.lineno for node in ast.parse("".join(linecache.getlines(file))).body]
            except SyntaxError:  # the file has changed since it ran
                starts = []
            return locate(file, max((start for start in starts if start <= line), default=line), "<module>")
    return None


def is_training(frames: Frames) -> bool:
    """Whether the code that is running holds an optimiser, a loss, or a model with gradients."""
    held = (value for frame, _ in frames if is_users(frame.f_code.co_filename) for value in frame.f_locals.values())
    return any(map(_is_of_training, held))


def _is_of_training(value: Any) -> bool:
    """By `type`, since `isinstance` would wake a lazy module."""
    if issubclass(type(value), nn.Module):
        return "_modules" in vars(value) and any(one.grad is not None for one in value.parameters())
    return issubclass(type(value), Optimizer) or (type(value) is Tensor and value.ndim == 0 and bool(value.grad_fn))


def guard_advice(statement: Location | None) -> str:
    if statement is None:
        return 'Put script code under `if __name__ == "__main__":`.'
    place = place_in_words(statement)
    return f'Put the statement{place}, and the script code around it, under `if __name__ == "__main__":`.'
