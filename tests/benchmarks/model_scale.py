"""The suite and `convert` on models of real size. Each is measured in a process of its own, for its peak memory."""

import resource
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import timm
import torch
from timm.models.vision_transformer import VisionTransformer

import vitspec
from tests.models.grammar import Apart, Packed, model_with, random_expression

from .measuring import Row, run_with_peak

BUILT = {  # with the targets, in forward passes and in GB
    "ViT-B/16": ("vit_base_patch16_224", 35, 3.5),
    "ViT-L/16": ("vit_large_patch16_224", 35, 8),
    "Swin-T": ("swin_tiny_patch4_window7_224", 60, 3),
}
DINOV2 = "hf:facebook/dinov2-small", "timm:vit_small_patch14_dinov2"
SMALL = {"img_size": 64, "patch_size": 8, "embed_dim": 48, "num_heads": 3, "depth": 4, "num_classes": 10}
TENFOLD = {"depth": {"depth": 40}, "tokens": {"img_size": (200, 208)}}  # from 4 blocks, and from 65 tokens to 651


@dataclass(frozen=True)
class Cost:
    suite_seconds: float
    suite_gb: float  # the process's peak
    resting_gb: float  # before the suite began
    forward_seconds: float
    forward_gb: float  # the weights, and what the pass keeps for its backward pass


def peak_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def cost(which: dict | str) -> Cost:
    """Of timm's model of that name, or of one of those sizes with explicit attention."""
    if sizes := isinstance(which, dict) and which:
        torch.set_num_threads(1)  # as the suite chooses for a small model
        timm.layers.set_fused_attn(False)
        vitspec.assert_conforms(VisionTransformer(**SMALL | {"img_size": 16, "depth": 1}))  # pays for the imports
    model = VisionTransformer(**sizes) if sizes else timm.create_model(which)
    check, resting, start = vitspec.assert_conforms, peak_gb(), time.perf_counter()
    check(model)
    suite = time.perf_counter() - start, peak_gb(), resting

    model, image = model.double().eval(), torch.randn(1, 3, *model.patch_embed.img_size, dtype=torch.float64)
    times = []
    for _ in range(21 if sizes else 6):
        start = time.perf_counter()
        with torch.no_grad():
            model(image)
        times.append(time.perf_counter() - start)
    kept = {weight.untyped_storage() for weight in model.parameters()}
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: kept.add(saved.untyped_storage()), lambda _: None):
        model(image)
    return Cost(*suite, statistics.median(times[1:]), sum(storage.nbytes() for storage in kept) / 1e9)


def apart(which: dict | str) -> Cost:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(cost, which).result()


def built() -> Iterator[Row]:
    for name, (timm_name, passes, most_gb) in BUILT.items():
        seen = apart(timm_name)
        times = seen.suite_seconds, seen.forward_seconds
        yield Row(f"the suite on a built {name}; one float64 forward pass", *times, "s", passes)
        yield Row("its peak memory; the limit", seen.suite_gb, most_gb, "GB", 1)


def convert() -> Iterator[Row]:
    with TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "vitspec", "convert", *DINOV2, "-o", Path(scratch, "out.safetensors")]
        exit_code, output, peak = run_with_peak(command)
    if exit_code:
        raise SystemExit(output)
    yield Row("peak memory of `convert`, facebook/dinov2-small to timm; the limit", peak / 1e9, 3, "GB", 1)


def matching() -> Iterator[Row]:
    """Compare the first random cores of the tests, at ViT-B's width and number of tokens.

    One side packs its projections. The other has them apart and in reverse, with their heads interleaved.
    """
    for seed in range(3):
        expression, roles = random_expression(seed)
        pair = [model_with(packing, expression, roles, 768, 12, depth=1, image_size=56) for packing in (Packed, Apart)]
        pair[1].layers[0].mixer.orders = [list(range(768))] * roles
        start = time.perf_counter()
        vitspec.assert_equivalent(*pair, input_shape=(3, 56, 56), in_process=True)
        work = f"`diff` of two unknown cores of {roles} projections at ViT-B's width; the limit"
        yield Row(work, time.perf_counter() - start, 60, "s", 1)


def growth() -> Iterator[Row]:
    small = apart(SMALL)
    for name, change in TENFOLD.items():
        large = apart(SMALL | change)
        times = large.suite_seconds / small.suite_seconds, large.forward_seconds / small.forward_seconds
        yield Row(f"ten times the {name}: growth of the suite's time; of the forward pass's", *times, "×", 1)
        before, after = (one.suite_gb - one.resting_gb for one in (small, large))
        work = f"the same for memory, from {before:.2f} GB to {after:.2f} GB"
        yield Row(work, after / before, large.forward_gb / small.forward_gb, "×", 1)
