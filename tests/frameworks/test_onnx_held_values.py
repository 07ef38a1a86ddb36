"""A file is judged on what it holds, wherever a drawn tensor would hide a fault."""

import pytest
import torch
import torch.nn.functional as F
from exporting import exported, small_timm
from foreign_helpers import check_of, judged, needs, troubles
from torch import nn

import vitspec

pytestmark = needs("onnx", "onnxruntime", "onnxscript")


class Model(nn.Module):
    """`positions` names the ways in which it tells its 4x4 patches apart."""

    def __init__(self, positions, stem=False):
        super().__init__()
        torch.manual_seed(0)
        self.positions, self.mask = positions.split(), None
        self.embed = nn.Conv2d(3, 16, 2, 2)
        if stem:
            self.embed = nn.Sequential(nn.Conv2d(3, 8, 3, 1, 1), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1))
        self.token, self.lookup = nn.Parameter(torch.zeros(1, 1, 16)), nn.Embedding(16, 16)
        shapes = dict(table=(1, 16, 16), map=(1, 16, 4, 4), small=(1, 16, 3, 3), bias=(2, 17, 17))
        for name, shape in (shapes | dict(rows=(1, 16, 4, 1), columns=(1, 16, 1, 4))).items():
            self.register_parameter(name, nn.Parameter(torch.randn(shape)))
        self.before, self.between, self.norm = (nn.LayerNorm(16) for _ in range(3))
        self.q, self.k, self.v, self.out = (nn.Linear(16, 16) for _ in range(4))
        self.mlp, self.head = nn.Sequential(nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 16)), nn.Linear(16, 5)

    def forward(self, x):
        x = self.embed(x)
        if "map" in self.positions:
            x = x + self.map
        if "rows" in self.positions:
            x = x + self.rows + self.columns
        if "small" in self.positions:
            x = x + F.interpolate(self.small, size=(4, 4), mode="bicubic")
        x = x.flatten(2).transpose(1, 2)
        if "table" in self.positions:
            x = x + self.table
        if "lookup" in self.positions:
            x = x + self.lookup(torch.arange(16))
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1)
        normed = self.before(x)
        q, k, v = (layer(normed).reshape(-1, 17, 2, 8).transpose(1, 2) for layer in (self.q, self.k, self.v))
        logits = q @ k.transpose(-1, -2) * 8**-0.5
        if "bias" in self.positions:
            logits = logits + self.bias
        if self.mask is not None:
            logits = logits + self.mask
        x = x + self.out((logits.softmax(-1) @ v).transpose(1, 2).flatten(2))
        return self.head(self.norm(x + self.mlp(self.between(x)))[:, 0])


def filled(model, names, value=0.0):
    for name in names.split():
        model.get_parameter(name).data[...] = value
    return model


def with_two_equal_cells():
    model = Model("map")
    model.map.data[..., 3, 3] = model.map.data[..., 1, 2]
    return model


BLIND = {
    "zeros": (lambda: filled(Model("table"), "table"), {}),
    "zeros, from dynamo": (lambda: filled(small_timm(depth=1, reg_tokens=2), "pos_embed"), dict(dynamo=True)),
    "zeros at a fixed batch": (lambda: filled(Model("table"), "table"), dict(batch=3)),
    "zeros behind a head of zeros": (lambda: filled(Model("table"), "table head.weight"), {}),
    "zeros after a stem": (lambda: filled(Model("table", stem=True), "table"), {}),
    "one number": (lambda: filled(Model("table"), "table", 0.3), {}),
    "one row": (lambda: filled(Model("table"), "table", torch.linspace(-1, 1, 16)), {}),
    "one cell, channels first": (lambda: filled(Model("map"), "map", torch.linspace(-1, 1, 16)[:, None, None]), {}),
    "two equal cells": (with_two_equal_cells, {}),
    "columns alone": (lambda: filled(Model("rows"), "rows"), {}),
    "resampled": (lambda: filled(Model("small"), "small"), {}),
    "looked up": (lambda: filled(Model("lookup"), "lookup.weight"), {}),
    "a relative bias": (lambda: filled(Model("bias"), "bias"), {}),
    "both kinds": (lambda: filled(Model("table bias"), "table bias"), {}),
}


@pytest.mark.parametrize("name", BLIND)
def test_a_file_that_holds_no_positions_fails(tmp_path, name):
    build, options = BLIND[name]
    result = judged(exported(build(), tmp_path / "model.onnx", **options))
    assert (result.verdict, result.cause) == ("fail", "permutation.sensitive")


def test_the_report_names_the_table_and_its_node(tmp_path):
    any_size = dict(batch=2, dynamic_axes={"x": {0: "batch", 2: "height", 3: "width"}})
    path = exported(filled(Model("table"), "table"), tmp_path / "model.onnx", **any_size)
    result = judged(path)
    assert "table" in check_of(result, "permutation.sensitive").location.source
    assert any("that the file holds" in note and "`table`" in note for note in result.notes)


FRESH = "head.weight head.bias out.weight out.bias q.bias k.bias v.bias embed.bias"


@pytest.mark.parametrize(
    ("positions", "zeros"),
    [("table", FRESH), ("table", "q.weight k.weight"), ("table bias", "bias"), ("table bias", "table")],
)
def test_zeros_that_hide_no_patch_are_still_drawn(tmp_path, positions, zeros):
    """So such a file has the architecture that it will have after training."""
    fresh = exported(filled(Model(positions), zeros), tmp_path / "fresh.onnx")
    trained = exported(Model(positions), tmp_path / "trained.onnx")
    assert not troubles(judged(fresh))
    facts = [judged(path).summary.architecture for path in (fresh, trained)]
    assert facts[0] == facts[1] != {}


def test_a_patch_projection_of_zeros_sees_no_patch(tmp_path):
    model = filled(Model("table"), "embed.weight")
    assert judged(exported(model, tmp_path / "model.onnx")).cause == "permutation.reach"


def test_a_weak_mask_is_not_drawn_as_a_bias(tmp_path):
    model = Model("table")
    model.mask = torch.full((17, 17), -30.5).triu(1)
    assert judged(exported(model, tmp_path / "model.onnx")).verdict == "fail"


@pytest.mark.parametrize("is_copy", [False, True])
def test_keys_that_have_the_weights_of_the_queries_fail(tmp_path, is_copy):
    model = Model("table")
    if is_copy:
        model.k.weight.data.copy_(model.q.weight)
    else:
        model.k = model.q
    assert judged(exported(model, tmp_path / "model.onnx")).cause == "structure.heads"


def test_the_report_says_that_shared_blocks_were_not_checked(tmp_path):
    model = small_timm()
    model.blocks[1].mlp = model.blocks[0].mlp
    result = judged(exported(model, tmp_path / "model.onnx"))
    assert any("whether the model shares them was not checked" in note for note in result.notes)


def test_a_table_of_zeros_still_equals_its_source(tmp_path):
    model = filled(small_timm(depth=1), "pos_embed")
    vitspec.assert_equivalent(model, exported(model, tmp_path / "model.onnx"), own_weights=True)
