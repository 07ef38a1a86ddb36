"""torch's process-wide switches that a training script sets, and under which vitspec's own operators would raise."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def without_debug_modes() -> Iterator[None]:
    """Neither switch changes what a model computes. Both are as they were afterwards, whoever has set them since."""
    before = _modes()
    _set_modes((0, False))
    try:
        yield
    finally:
        _set_modes(before)


def _modes() -> tuple[int, bool]:
    return torch.get_deterministic_debug_mode(), torch.is_anomaly_enabled()


def _set_modes(modes: tuple[int, bool]) -> None:
    if modes != _modes():
        torch.set_deterministic_debug_mode(modes[0])
        torch.set_anomaly_enabled(modes[1], torch.is_anomaly_check_nan_enabled())
