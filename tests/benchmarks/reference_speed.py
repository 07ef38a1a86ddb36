"""The reference ViT-S/16 with its shape checks on, against timm's."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitspec import ViT, shape_checks

from .measuring import Row

BATCH = 8
ROUNDS = 10


def infer(model: nn.Module, images: Tensor) -> Callable[[], object]:
    return torch.inference_mode()(partial(model.eval(), images))


def train(model: nn.Module, images: Tensor) -> Callable[[], object]:
    optimiser = torch.optim.AdamW(model.train().parameters(), lr=1e-4)
    labels = torch.arange(len(images))

    def step() -> None:
        optimiser.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimiser.step()

    return step


def medians(ours: Callable[[], object], baseline: Callable[[], object], rounds: int) -> tuple[float, float]:
    """The median CPU time of each. Page faults move single runs by a tenth, so a minimum would reward luck."""
    seconds: dict[Callable[[], object], list[float]] = {ours: [], baseline: []}
    for index in range(1 + rounds):
        # Taking turns to go first spreads any drift in the machine's load over both.
        for work in (ours, baseline) if index % 2 else (baseline, ours):
            start = time.process_time()
            work()
            seconds[work].append(time.process_time() - start)
    # The first round is cold.
    return statistics.median(seconds[ours][1:]), statistics.median(seconds[baseline][1:])


def against_timm() -> Iterator[Row]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # with more, CPU time also counts threads that spin while they wait
    try:
        torch.manual_seed(0)
        ours, baseline = ViT.preset("S"), timm.create_model("vit_small_patch16_224")
        images = torch.randn(BATCH, 3, 224, 224)
        for name, work in (("inference", infer), ("a training step", train)):
            with shape_checks(True):
                seconds = medians(work(ours, images), work(baseline, images), ROUNDS)
            yield Row(f"reference ViT-S/16, batch {BATCH}, checks on, {name}; timm's", *seconds, "s", 1.05)
    finally:
        torch.set_num_threads(threads)
