"""Whole pytest processes, in a scratch repo."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .measuring import PYTEST, ROOT, Row, side_by_side

TIMM = "timm.models.vision_transformer:VisionTransformer"
FLOOR = """
import torch
from timm.models.vision_transformer import VisionTransformer


def test_forward():
    model = VisionTransformer(img_size=8, patch_size=4, embed_dim=16, depth=2, num_heads=2, num_classes=7)
    assert model(torch.zeros(1, 3, 8, 8)).shape == (1, 7)
"""
# Right at the smallest drawn size, so that the failure has to be shrunk.
FAULTY = """
from timm.models.vision_transformer import VisionTransformer


class Faulty(VisionTransformer):
    def __init__(self, **options):
        super().__init__(**options)
        for block in self.blocks:
            block.attn.fused_attn, block.attn.scale = False, 8**-0.5
"""
SWEEP = 20  # models
WORKER_SECONDS = 0.3  # the most that a worker may add for one model
UNRELATED = "def test_sum():\n    assert sum([1, 2]) == 3\n"


def suite() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "test_floor.py").write_text(FLOOR)
        (folder / "faulty.py").write_text(FAULTY)
        checks = [((*PYTEST, "conformance", "--impl", impl), code) for impl, code in ((TIMM, 0), ("faulty:Faulty", 1))]
        floor, correct, faulty = side_by_side(folder, 3, ((*PYTEST, "test_floor.py"), 0), *checks)
    yield Row("the suite on timm's `VisionTransformer`; one test that imports and runs it", correct, floor, "s", 2.2)
    yield Row("the suite on it with a wrong scale, shrinking included; on the correct one", faulty, correct, "s", 1.5)


def worker() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        impls = [shutil.copy(ROOT / "tests/models/editable.py", Path(scratch, f"net{n}.py")) for n in range(SWEEP)]
        command = (*PYTEST, "conformance", "--vit-examples=2", *(f"--impl={impl}" for impl in impls))
        apart, together = side_by_side(Path(scratch), 3, (command, 0), ((*command, "--vit-in-process"), 0))
    most = 1 + WORKER_SECONDS * SWEEP / together
    yield Row(f"{SWEEP} small models, each in a worker; with `--vit-in-process`", apart, together, "s", most)


def plugin() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / "test_unrelated.py").write_text(UNRELATED)
        on, off = side_by_side(Path(scratch), 20, (PYTEST, 0), ((*PYTEST, "-p", "no:vitspec"), 0))
    yield Row("an unrelated pytest run; with the plugin disabled", on, off, "s", 1.05)
