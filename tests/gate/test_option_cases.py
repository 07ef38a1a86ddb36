"""--vit-options, and the form of warnings in the terminal."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from gate_samples import check_of

import vitspec

SOURCE = (Path(__file__).parents[1] / "models" / "shipped.py").read_text()
SKIPS_A_PATCH = "x[:, 1:].mean(1)", "x[:, 2:].mean(1)"
CROPS = "images.shape[-2:] != self.size", "False"
SHAPES = ("-k", "shape or structure.readout")


@pytest.fixture
def check(tmp_path):
    def run(edit, *options):
        (tmp_path / "net.py").write_text(SOURCE.replace(*edit))
        command = [sys.executable, "-m", "vitspec", "check", "net.py", "--examples=1", "--json=out.json", *options]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return done, json.loads((tmp_path / "out.json").read_text())["results"][0]

    return run


def test_a_fault_behind_an_option_fails_as_a_case_of_its_own(check):
    done, result = check(SKIPS_A_PATCH, "--options", *SHAPES)
    assert (done.returncode, result["cause"]) == (1, "structure.readout")
    assert [(option["argument"], option["value"], option["verdict"]) for option in result["options"]] == [
        ("qkv_bias", "False", "pass"),
        ("pool", "'mean'", "fail"),
    ]
    readout = check_of(result, "structure.readout")
    assert "pool='mean'" in readout["case"]
    assert "With pool='mean': The mean covers 3 of the 4" in done.stdout
    assert "--vit-options" in next(line for line in done.stdout.splitlines() if "Replay" in line)


def conforms(tmp_path, *edit, **options):
    (tmp_path / "net.py").write_text(SOURCE.replace(*edit))
    vitspec.assert_conforms(str(tmp_path / "net.py"), examples=1, in_process=True, **options)


def test_an_argument_that_is_fixed_is_not_changed(tmp_path):
    conforms(tmp_path, *SKIPS_A_PATCH, options=True, arguments={"pool": "token", "qkv_bias": True})


def test_a_choice_that_the_constructor_refuses_is_no_fault(tmp_path):
    conforms(tmp_path, '("token", "mean")', '("token",) or pool == "max"', options=True, arguments={"qkv_bias": True})


def test_a_choice_that_crashes_the_constructor_is_one(tmp_path):
    slip = "self.size, self.pool = tuple(image_size), {'token': pool}[pool]"
    with pytest.raises(AssertionError, match=r"With pool='mean'.*KeyError"):
        conforms(
            tmp_path, "self.size, self.pool = tuple(image_size), pool", slip, options=True, arguments={"qkv_bias": True}
        )


def test_a_waiver_that_only_an_option_needs_is_in_use(tmp_path):
    edit = (
        "return self.head(pooled)",
        "return self.head(pooled) if self.pool == 'token' else self.head(pooled).softmax(-1)",
    )
    settings = {"options": True, "strict": True, "arguments": {"qkv_bias": True}}
    conforms(tmp_path, *edit, waive={"structure.readout": "served so"}, **settings)


def test_the_verdict_leads_and_a_harmless_warning_takes_one_line(check):
    done, result = check(CROPS)
    lines = done.stdout.partition(" vitspec =")[2].splitlines()[1:]
    assert (done.returncode, lines[0].split()) == (0, ["Verdict", "PASS"])
    assert [line for line in lines if line.startswith("WARN shape.refusal") and "row of pixels is ignored" in line]
    assert "Replay" not in done.stdout
    assert check_of(result, "shape.refusal")["status"] == "warned"


@pytest.mark.parametrize(("option", "label", "code"), [("-v", "WARN", 0), ("--strict", "FAIL", 1)])
def test_the_long_form_is_kept(option, label, code, check):
    done, _ = check(CROPS, option, *SHAPES)
    assert done.returncode == code
    assert f"{label} shape.refusal" in done.stdout and "Replay" in done.stdout and "or pad it" in done.stdout
