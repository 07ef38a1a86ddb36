"""torch's process-wide switches that a training script sets, and under which vitspec's own operators would raise."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def without_debug_modes() -> Iterator[None]:
    """Switch off deterministic algorithms and anomaly detection. Neither changes what a model computes.

    Both are as they were afterwards, whoever has set them since.
    """
    determinism, detects_anomalies = _current_modes()
    _set_modes(determinism=0, detects_anomalies=False)
    try:
        yield
    finally:
        _set_modes(determinism, detects_anomalies)


def _current_modes() -> tuple[int, bool]:
    return torch.get_deterministic_debug_mode(), torch.is_anomaly_enabled()


def _set_modes(determinism: int, detects_anomalies: bool) -> None:
    if (determinism, detects_anomalies) != _current_modes():
        torch.set_deterministic_debug_mode(determinism)
        torch.set_anomaly_enabled(detects_anomalies, torch.is_anomaly_check_nan_enabled())
