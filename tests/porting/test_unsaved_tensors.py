"""A port neither makes up a tensor that the checkpoint lacks, nor prints an error that compared nothing."""

import json
import runpy
from pathlib import Path

import pytest
import torch
from port_helpers import error, trained
from safetensors.torch import load_file
from torch import nn

import vitspec
from vitspec.checkpoints.sets import Checkpoint
from vitspec.config.settings import Settings
from vitspec.porting.comparison import compare
from vitspec.porting.messages import Request
from vitspec.porting.reproducing import check_reproducible
from vitspec.porting.sides import open_model
from vitspec.workers.progress import report

SOURCE = """
import numpy as np
import torch
from torch import nn

SHAPE = (1, 4, 8)
DRAWN = torch.randn(SHAPE)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 8, 4, 4)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True, norm_first=True)
        self.norm, self.head = nn.LayerNorm(8), nn.Linear(8, 3)
        {setup}

    def cached(self):
        if self.table is None:
            self.table = torch.randn(SHAPE)
        return self.table

    def forward(self, images):
        tokens = self.patches(images).flatten(2).mT + {table}
        return self.head(self.norm(self.block(tokens)).mean(1))
    {methods}
"""
LEARNED = "self.table = nn.Parameter(torch.randn(SHAPE))"
PLAIN = "self.table = torch.randn(SHAPE)"
SINES = "self.table = torch.arange(32.0).sin().view(SHAPE)"
UNSET = "self.register_buffer('table', torch.empty(SHAPE), persistent=False)"
AS_EXTRA_STATE = """
    def get_extra_state(self): return self.table
    def set_extra_state(self, table): self.table = table
"""
SHAPE = (3, 8, 8)


def saved(name, setup, table="self.table", methods="", without=()):
    """Write NAME.py and NAME.pt, and return the model that was saved."""
    Path(f"{name}.py").write_text(SOURCE.format(setup=setup, table=table, methods=methods))
    torch.manual_seed(7)
    model = runpy.run_path(f"{name}.py")["Net"]().eval()
    torch.save({key: entry for key, entry in model.state_dict().items() if key not in without}, f"{name}.pt")
    return model


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check(name):
    request = Request(f"{name}.py", Settings(input_shape=SHAPE), Checkpoint(Path(f"{name}.pt")))
    with open_model(request, "A", report) as opened:
        check_reproducible(opened, report)


@pytest.mark.parametrize(
    ("setup", "table", "named"),
    [
        ("self.register_buffer('table', torch.randn(SHAPE), persistent=False)", "self.table", "`table`"),
        ("self.tables = [nn.Parameter(torch.randn(SHAPE))]", "self.tables[0]", r"`tables\[0\]`"),
        ("self.table = None", "self.cached()", "`table`"),
        ("self.table = torch.empty(SHAPE)", "self.table", "`table`"),
        (UNSET, "self.table", "`table`"),
        ("pass", "DRAWN", r"A tensor of shape \[1, 4, 8\]"),
        ("self.table = np.random.rand(*SHAPE)", "torch.from_numpy(self.table).float()", "A tensor of shape"),
    ],
)
def test_a_drawn_table_is_found_wherever_it_is_kept(setup, table, named):
    saved("net", setup, table)
    with pytest.raises(vitspec.VitspecError, match=f"(?s)net.pt does not hold.*{named}.*net.py:24"):
        check("net")


def test_so_is_a_drawn_number_if_it_moves_the_output():
    saved("net", f"{LEARNED}; self.gain, self.idle = np.random.rand(), 1", "self.gain * self.table")
    with pytest.raises(vitspec.VitspecError, match=r"(?s)net.pt does not hold.*\n`gain`, for which"):
        check("net")
    saved("net", f"{LEARNED}; self.idle = torch.rand(1).item()")
    check("net")


def test_so_is_a_table_that_the_model_lets_a_checkpoint_lack():
    lenient = "def load_state_dict(self, state, strict): return super().load_state_dict(self.state_dict() | state)"
    saved("net", LEARNED, methods=lenient, without=["table"])
    with pytest.raises(vitspec.VitspecError, match="`table`"):
        check("net")


@pytest.mark.full
@pytest.mark.parametrize(
    ("setup", "table", "methods"),
    [
        (SINES, "self.table", ""),
        ("self.table = torch.randn(SHAPE, generator=torch.Generator().manual_seed(3))", "self.table", ""),
        (f"{LEARNED}; self.order = torch.arange(4).flip(0)", "self.table[:, self.order]", ""),
        (f"{LEARNED}; self.idle = torch.rand(1)", "self.table + self.idle.new_zeros(1)", ""),
        (f"{LEARNED}; self.view = self.table.data[0]", "self.view", ""),
        (PLAIN, "self.table", AS_EXTRA_STATE),
    ],
    ids=["formula", "own seed", "indices", "drawn to no effect", "a view of a parameter", "extra state"],
)
def test_a_table_that_comes_back_is_converted(setup, table, methods, vitspec_command):
    source, target = saved("a", setup, table, methods), saved("b", LEARNED)
    done = vitspec_command("convert", "a.py", "b.py", "--weights=a.pt", "--input=3,8,8", "-o", "out.safetensors")
    assert done.exit_code == 0, done.stderr
    target.load_state_dict(load_file("out.safetensors"))
    images = torch.randn(2, *SHAPE)
    assert error(target(images), source(images)) < 1e-5


@pytest.mark.full
def test_so_does_one_that_the_model_fills_when_it_is_asked_to():
    saved("net", UNSET, methods="def init_weights(self): self.table.copy_(torch.arange(32.0).sin().view(SHAPE))")
    reference = vitspec.to_reference("net.py", weights="net.pt", input_shape=SHAPE)
    assert reference.token_embed.positions.flatten().equal(torch.arange(32.0).sin())


@pytest.mark.full
def test_every_port_stops(vitspec_command):
    saved("a", PLAIN), saved("b", LEARNED)
    done = vitspec_command("convert", "a.py", "b.py", "--weights=a.pt", "--input=3,8,8", "-o", "out.safetensors")
    assert (done.exit_code, "`table`" in done.stderr, Path("out.safetensors").exists()) == (1, True, False)
    for weights in (["--weights=a.pt"], ["--weights=a.pt", "--weights=a.pt"], ["--as-built"]):
        done = vitspec_command("diff", "a.py", "a.py", *weights, "--input=3,8,8", "--json=diff.json")
        found = json.loads(Path("diff.json").read_text())
        assert (done.exit_code, found["output_error"], "`table`" in found["error"]) == (1, None, True)
    for port in (vitspec.to_reference, vitspec.from_pretrained):
        with pytest.raises(vitspec.VitspecError, match="`table`"):
            port("a.py", weights="a.pt", input_shape=SHAPE)


@pytest.mark.full
def test_a_built_model_that_is_given_a_checkpoint(recwarn):
    drawn, computed, shared = saved("a", PLAIN), saved("b", SINES), saved("c", "pass", "DRAWN")
    with pytest.raises(vitspec.VitspecError, match="`table`"):
        vitspec.to_reference(type(drawn)(), weights="a.pt", input_shape=SHAPE)
    images = torch.randn(2, *SHAPE)
    assert error(vitspec.to_reference(drawn, input_shape=SHAPE)(images), drawn(images)) < 1e-5
    reference = vitspec.to_reference(type(computed)(), weights="b.pt", input_shape=SHAPE)
    assert error(reference(images), computed(images)) < 1e-5 and not recwarn
    with pytest.warns(UserWarning, match="c.pt does not hold the tensor at .*not checked"):
        vitspec.to_reference(shared, weights="c.pt", input_shape=SHAPE)


@pytest.mark.full
def test_a_target_whose_drawn_table_would_be_lost(vitspec_command):
    saved("a", LEARNED), saved("b", f"{LEARNED}; self.offset = torch.randn(SHAPE)", "self.table + self.offset")
    done = vitspec_command("convert", "a.py", "b.py", "--weights=a.pt", "--input=3,8,8", "-o", "out.safetensors")
    assert (done.exit_code, "`offset`" in done.stderr, Path("out.safetensors").exists()) == (1, True, False)


@pytest.mark.full
def test_a_head_of_zeros_hides_nothing(vitspec_command):
    zeros = f"{LEARNED}; nn.init.zeros_(self.head.weight)"
    first = saved("a", zeros)
    saved("b", f"{LEARNED}; self.block.norm1.eps = 0.1")
    done = vitspec_command("convert", "a.py", "b.py", "--weights=a.pt", "--input=3,8,8", "-o", "out.safetensors")
    assert "the same for every image" in done.stdout
    assert float(done.stdout.partition("Output error")[2].split()[0]) > 1e-4
    second = trained(saved("c", LEARNED))
    second.head.load_state_dict(first.head.state_dict())
    requests = [Request(model, Settings(input_shape=SHAPE)) for model in (first, second)]
    comparison = compare(*requests, "own", tolerance=1e-3)
    assert (comparison.output_error, comparison.verdict) == (0, "unverified")


class WithFeatures(nn.Module):
    """No ViT, so only its outputs can be compared."""

    def __init__(self, classes):
        super().__init__()
        self.head = nn.Linear(3, classes)

    def forward(self, images):
        features = images.mean((2, 3))
        return self.head(features), features


def test_a_further_output_does_not_stand_in_for_the_first():
    requests = [Request(WithFeatures(classes), Settings(input_shape=SHAPE)) for classes in (5, 7)]
    assert compare(*requests, "own", tolerance=1e-3).verdict == "not equivalent"
