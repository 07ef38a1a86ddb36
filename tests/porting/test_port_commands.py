import json
import os
import re
import shlex
import signal
from pathlib import Path

import pytest
import torch
from port_helpers import VARIANT, bits, trained, variant
from safetensors.torch import load_file, save_file

from tests.models.variants import Variant

TORCHVISION = "torchvision:vit_b_16"
SIZES = {"image_size": 16, "patch_size": 4, "num_layers": 2, "num_heads": 3, "hidden_dim": 24, "mlp_dim": 48}
SMALL = [f"--arg-b={key}={value}" for key, value in (SIZES | {"num_classes": 5}).items()]
CONVERT = ("convert", VARIANT, VARIANT, "--weights", "a.pth", "-o", "b.safetensors")


@pytest.fixture(autouse=True)
def checkpoint(tmp_path):
    torch.save({"state_dict": variant().half().state_dict()}, tmp_path / "a.pth")


@pytest.mark.full
def test_convert_then_follow_the_advice_then_diff(vitspec_command, tmp_path):
    both = (VARIANT, TORCHVISION, "--weights", "a.pth", "--arg-a", "norm_eps=1e-12", *SMALL)
    converted = vitspec_command("convert", *both, "-o", "b.safetensors")
    assert converted.exit_code == 0
    assert re.search(r"(?s)WARNING norm eps: 1e-12 in A, 1e-06 in B.*vision_transformer.py:\d+", converted.stdout)
    assert "Recovering the architecture of B" in converted.stderr
    assert {tensor.dtype for tensor in load_file(tmp_path / "b.safetensors").values()} == {torch.float16}

    as_it_stands = vitspec_command("diff", *both, "--weights", "b.safetensors")
    assert as_it_stands.exit_code == 1
    assert "Differences   norm eps\n" in as_it_stands.stdout
    advice = shlex.split(re.search("--arg-b .*", converted.stdout)[0])
    assert vitspec_command("diff", *both, "--weights-b", "b.safetensors", *advice).exit_code == 0


@pytest.mark.full
def test_advice_for_a_flavour_of_gelu(vitspec_command):
    converted = vitspec_command(*CONVERT, "--arg-a", "activation=gelu_tanh")
    assert converted.exit_code == 0
    assert "--arg-b activation=gelu_tanh" in converted.stdout


@pytest.mark.full
def test_advice_is_given_only_if_it_works(vitspec_command):
    converted = vitspec_command(*CONVERT, "--arg-b", "fault=eps_ignored")
    assert "No constructor argument was found" in converted.stdout


@pytest.mark.full
@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ((), "drawn for A, carried into B"),
        (("--weights", "a.pth"), "A's from a.pth, carried into B"),
        (("--weights-b", "a.pth"), "B's from a.pth, carried into A"),
        (("--weights", "a.pth", "--weights", "a.pth"), "A's from a.pth, and B's from a.pth"),
        (("--as-built",), "A's as built, and B's as built"),
    ],
)
def test_diff_says_which_weights_it_used(vitspec_command, options, weights):
    result = vitspec_command("diff", VARIANT, VARIANT, "--arg-b", "fused=true", *options)
    assert (result.exit_code, f"Weights       {weights}\n" in result.stdout) == (0, True)


@pytest.mark.full
@pytest.mark.parametrize(
    ("key", "stage"), [("blocks.1.attention.v.weight", "blocks.1.attended"), ("embedding.class_token", "tokens")]
)
def test_diff_names_a_tensor_that_was_never_copied(vitspec_command, tmp_path, key, stage):
    with torch.random.fork_rng():
        torch.manual_seed(7)  # not the seed with which vitspec builds B
        initial = Variant().state_dict()[key]
    save_file(variant().half().state_dict() | {key: initial}, tmp_path / "b.safetensors")
    result = vitspec_command("diff", VARIANT, VARIANT, "--weights", "a.pth", "--weights-b", "b.safetensors")
    assert result.exit_code == 1
    assert re.search(rf"TENSOR {key} .*initial value", result.stdout)
    assert f"Diverges at   {stage}" in result.stdout


def test_it_never_overwrites_unasked(vitspec_command, tmp_path):
    (tmp_path / "b.safetensors").write_text("precious")
    refused = vitspec_command(*CONVERT)
    assert (refused.exit_code, "--force" in refused.stderr) == (4, True)
    assert (tmp_path / "b.safetensors").read_text() == "precious"
    assert vitspec_command(*CONVERT, "--force").exit_code == 0
    assert bits(load_file(tmp_path / "b.safetensors")) == bits(variant().half().state_dict())


@pytest.mark.full
@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_write_leaves_no_file(vitspec_command, tmp_path, monkeypatch, number):
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(number))  # the draft is on disk at this point
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        assert vitspec_command(*CONVERT).exit_code != 0
    finally:
        signal.signal(signal.SIGINT, before)
    assert os.listdir(tmp_path) == ["a.pth"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ((*CONVERT, "--arg-b", "num_heads=2"), 1, "REFUSED heads: 3 in A, 2 in B"),
        ((*CONVERT, "--arg", "depth=3"), 1, "another model"),
        ((*CONVERT, "--arg-b", "fault=softmax_twice"), 1, "was not recovered. scaling.softmax"),
        (("convert", VARIANT, VARIANT, "-o", "b.safetensors"), 1, "no weights"),
        ((*CONVERT[:-1], "b.pth"), 4, "b.safetensors"),
        (("diff", VARIANT, "tests.models.outside:PlainCNN"), 1, "no attention"),
        (("diff", VARIANT, "no_such_module"), 1, "no_such_module"),
        (("diff", VARIANT, VARIANT, "--weights", "missing.pth"), 4, "no checkpoint missing.pth"),
        (("diff", VARIANT, VARIANT, "--weights", "a.pth", "--drawn"), 4, "--drawn"),
        (("diff", VARIANT, VARIANT, *["--weights", "a.pth"] * 3), 4, "one checkpoint for each side"),
        (("diff", VARIANT, VARIANT, "--tolerance", "nan"), 4, "The tolerance must be"),
        (("diff", VARIANT, VARIANT, "--weights-key", "ema"), 4, "Give one with --weights"),
        (("diff", VARIANT, VARIANT, "--weights", "a.pth", "--json", "a.pth"), 4, "Will not write over a.pth"),
        (("diff", VARIANT, VARIANT, *["--weights", "a.pth"] * 2, "--weights-key", "ema"), 1, "Neither checkpoint"),
        ((*CONVERT[:-1], "folder"), 4, "Only for an hf: model"),
        (("diff", VARIANT, VARIANT, "--arg-a", "depth"), 4, "KEY=VALUE"),
        (("diff", VARIANT, VARIANT, "--arg-b", "norm=nn.LayerNrom"), 4, "Did you mean LayerNorm"),
        (("diff", VARIANT, VARIANT, "--arg-b", "norm=partial(print, end=1)"), 4, "one layer of torch.nn"),
    ],
)
def test_failures_are_plain_and_write_nothing(vitspec_command, tmp_path, arguments, code, message):
    result = vitspec_command(*arguments)
    assert result.exit_code == code
    assert message in result.stderr
    assert os.listdir(tmp_path) == ["a.pth"]


def test_diff_writes_json_whatever_the_outcome(vitspec_command, tmp_path):
    def report(*options):
        code = vitspec_command(
            "diff", VARIANT, VARIANT, "--weights", "sets.pth", *options, "--json", "d.json"
        ).exit_code
        return code, json.loads((tmp_path / "d.json").read_text())

    state, key = variant().half().state_dict(), "blocks.1.attention.out.bias"
    sets = {"model": state | {key: -state[key]}, "ema": state, "diverged": state | {key: state[key] / 0}}
    torch.save(sets, tmp_path / "sets.pth")
    code, differing = report("--weights-b", "a.pth")
    assert (code, differing["format"], differing["equivalent"], differing["diverges"]) == (
        1,
        1,
        False,
        "blocks.1.attended",
    )
    assert (differing["output_error"] > 1e-3, differing["parts"][0]["tensors"][0]["b"]) == (True, [key])
    code, same = report("--weights-b", "a.pth", "--weights-key", "ema")
    assert (code, same["equivalent"], same["output_error"], same["diverges"]) == (0, True, 0.0, None)
    code, broken = report("--weights-key-a", "diverged")
    assert (code, broken["equivalent"], broken["output_error"], broken["verdict"]) == (1, False, None, "error")
    assert f"{key} hold NaN or infinity" in broken["error"]
    manual = (Path(__file__).parents[2] / "docs/porting.md").read_text(encoding="utf-8")
    assert [key for key in differing if f"`{key}`" not in manual] == []


@pytest.mark.full
def test_a_folder_that_from_pretrained_opens(vitspec_command, tmp_path):
    import transformers

    sizes = dict(image_size=16, patch_size=4, hidden_size=24, num_hidden_layers=1, num_attention_heads=3, num_labels=5)
    model = trained(transformers.ViTForImageClassification(transformers.ViTConfig(**sizes, intermediate_size=48)))
    model.save_pretrained(tmp_path / "before")
    command = ("convert", "hf:./before", "hf:./before", "--arg-b", "num_labels=9", "--new-head", "-o")
    result = vitspec_command(*command, "after")
    assert (result.exit_code, "B has a new head" in result.stdout) == (0, True)
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("before", "after"))
    assert (before.keys(), [key for key in before if not after[key].equal(before[key])]) == (
        after.keys(),
        ["classifier.bias", "classifier.weight"],
    )
    opened, report = type(model).from_pretrained(tmp_path / "after", output_loading_info=True)
    assert (opened.num_labels, any(report.values())) == (9, False)
    assert vitspec_command(*command, "after").exit_code == vitspec_command(*command, "before", "--force").exit_code == 4
