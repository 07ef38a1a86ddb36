"""Made-up results to test the reports with, and a model file to plant faults in."""

import json
import textwrap
from dataclasses import replace
from pathlib import Path

import numpy as np

from vitspec.catalogue import CLAUSES
from vitspec.results import AttentionMaps, Check, Finding, Location, ModelSummary, Result, StageReport

# Edits for `write_model`.
SCALE_BY_WIDTH = ("alpha=self.head_size**-0.5", "alpha=size**-0.5")
OTHER_EPS = ("eps=1e-6", "eps=1e-5")
FUSED = ("torch.bmm(F.softmax(energy, dim=2), v)", "F.scaled_dot_product_attention(q, k, v)")
DEPRECATED = ("bsz, length, size = h.size()", "bsz, length, size = h.size(); __import__('warnings').warn('old')")

LINE = Location("mypkg/vit.py", 31, "Attention.forward", "blocks.0.attn", "scores = (q @ k.mT) * self.scale")
CASE = "ViT(image_size=8, patch_size=4, embed_dim=24, depth=2, num_heads=3)"
FACTS = {"norm_eps": 1e-6, "activation": "gelu", "blocks.0.attn.heads": 3, "blocks.1.attn.heads": 3}
SHAPES = {
    "images": (2, 3, 8, 8),
    "patches": (2, 4, 24),
    "tokens": (2, 5, 24),
    "blocks.0.attn.maps": (2, 3, 5, 5),
    "blocks.0.attended": (2, 5, 24),
    "blocks.0.output": (2, 5, 24),
    "blocks.1.attn.maps": (2, 3, 5, 5),
    "blocks.1.attended": (2, 5, 24),
    "blocks.1.output": (2, 5, 24),
    "outputs.0": (2, 7),
}


def model_summary(errors, **fields):
    return ModelSummary(
        case=CASE,
        headline="2 blocks, width 24, 3 heads",
        architecture=FACTS,
        variants=("no qkv bias",),
        stages=tuple(
            StageReport(name, shape, error) for (name, shape), error in zip(SHAPES.items(), errors, strict=True)
        ),
        roles={"cls": "the class token"},
        pixel_tokens=[[row // 4 * 2 + column // 4 for column in range(8)] for row in range(8)],
        **fields,
    )


def result_with(*checks, impl="mypkg.vit", **fields):
    """A result in which every other clause passed."""
    given = {check.id: check for check in checks}
    return Result(impl, tuple(given.get(id, Check(id, "passed")) for id in CLAUSES), **fields)


def passing(impl="mypkg.vit"):
    return result_with(impl=impl, max_error=3e-16, summary=model_summary([None, 0.0, *[3e-16] * 8]))


def failing(impl="mypkg.vit", seen="Attention logits are scaled by 0.2041.", line=LINE):
    finding = Finding("scaling.attention", seen, "Expected 0.3536.", line)
    model, reference = np.random.default_rng(0).dirichlet(np.ones(5), (2, 5)).tolist()
    maps = AttentionMaps("blocks.0.attn.maps", model, reference)
    return result_with(
        Check("shape.refusal", "warned", "A 9x9 image is cropped."),
        Check("permutation.invariant", "failed", "Shuffling changes the output."),
        Check("scaling.attention", "failed", seen, (finding,), line, case=CASE),
        Check("equivalence.forward", "failed", "Outputs differ by 0.031.", because="scaling.attention"),
        Check("equivalence.gradients", "failed", "Gradients differ by 0.2.", because="equivalence.forward"),
        Check("equivalence.paths", "unverified", "Blocked by the scale.", because="scaling.attention"),
        impl=impl,
        cause="scaling.attention",
        max_error=0.031,
        summary=model_summary([None, 0.0, 1e-16, 0.2, *[0.031] * 6], diverges="blocks.0.attn.maps", attention=maps),
    )


def unrecognised(impl="mypkg.resnet"):
    lost = [Check(id, "unverified", "No attention was found.", location=LINE) for id in list(CLAUSES)[1:]]
    return result_with(*lost, impl=impl)


def unloadable(impl="mypkg.typo"):
    return replace(unrecognised(impl), error="No module named mypkg.typo. Did you mean mypkg.vit?")


def write_model(path, *edits):
    """A correct ViT's source, with each (old, new) edit made."""
    source = (Path(__file__).parents[1] / "models/idioms/folded_heads.py").read_text(encoding="utf-8")
    for old, new in edits:
        assert old in source
        source = source.replace(old, new)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(source, encoding="utf-8")
    return path


def results_in(path):
    return {result["impl"]: result for result in json.loads(path.read_text())["results"]}


def check_of(result, clause):
    return next(check for check in result["checks"] if check["id"] == clause)


def on_import(code):
    """An edit that runs `code` when the model's file is imported."""
    return "class SelfAttn(", f"{code}\nclass SelfAttn("


def on_forward(code):
    return "        h = self.w_in(", f"{textwrap.indent(code, ' ' * 8)}\n        h = self.w_in("


def with_method(code):
    return "    def forward(self, img):", f"{textwrap.indent(code, ' ' * 4)}\n    def forward(self, img):"


def write_twins(folder):
    """Two checkouts whose models import a `layers` of the same name. Only the second has a wrong scale."""
    for checkout, edits in (("old", ()), ("new", (SCALE_BY_WIDTH,))):
        write_model(folder / checkout / "layers.py", *edits)
        (folder / checkout / "models").mkdir()
        (folder / checkout / "models/vit.py").write_text(
            "import pathlib, sys\nsys.path.insert(0, str(pathlib.Path(__file__).parents[1]))\n"
            "from layers import PatchClassifier\n"
        )
    return "old/models/vit.py:PatchClassifier", "new/models/vit.py:PatchClassifier"
