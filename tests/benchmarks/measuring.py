"""Time a process, and put a measurement beside its baseline."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
PYTEST = (sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider")


@dataclass(frozen=True)
class Row:
    work: str
    measured: float
    baseline: float
    unit: str
    most: float  # the target for measured / baseline

    def __str__(self) -> str:
        ratio = self.measured / self.baseline
        cells = (f"{value:{'.3g' if value < 100 else '.0f'}} {self.unit}" for value in (self.measured, self.baseline))
        target = f"≤ {self.most:.3g}×" + ("" if ratio <= self.most else ", missed")
        return f"| {self.work} | {' | '.join(cells)} | {ratio:.2f}× | {target} |"


def seconds(command: Sequence[str], folder: Path, exit_code: int = 0) -> float:
    start = time.perf_counter()
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode != exit_code:
        raise SystemExit(f"{' '.join(command)} exited {done.returncode}:\n{done.stdout}{done.stderr}")
    return time.perf_counter() - start


def side_by_side(folder: Path, rounds: int, *runs: tuple[Sequence[str], int]) -> list[float]:
    """The median time of each (command, exit code). They take turns, after a round that warms the caches."""
    times = [[seconds(command, folder, code) for command, code in runs] for _ in range(1 + rounds)]
    return [statistics.median(column) for column in zip(*times[1:], strict=True)]


def run_with_peak(command: Sequence[str | Path]) -> tuple[int, str, int]:
    """The exit code, the output, and the most memory that the command and its workers held together."""
    process, peak = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True), 0
    while True:
        with suppress(psutil.Error):  # one of them has just ended
            peak = max(peak, sum(one.memory_full_info().pss for one in [process, *process.children(recursive=True)]))
        with suppress(subprocess.TimeoutExpired):
            output, _ = process.communicate(timeout=0.2)
            return process.returncode, output, peak


def cores() -> int:
    return len(os.sched_getaffinity(0))
