"""Opaque parts as the user meets them: in each report, and in each way of accepting one."""

import json
from pathlib import Path

import pytest

import vitspec
from vitspec.config.options import from_command_line
from vitspec.config.project import load_project

EDITABLE = Path(__file__).parents[1] / "models" / "editable.py"
STEM = "nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.Softsign(), nn.Conv2d(8, dim, patch_size, patch_size))"


@pytest.fixture
def hybrid(repo):
    path = repo / "hybrid.py"
    path.write_text(EDITABLE.read_text().replace("nn.Conv2d(3, dim, patch_size, patch_size)", STEM))
    return path


def test_from_unverified_to_a_locked_pass(hybrid, repo, run):
    check = ("vitspec", "check", "hybrid.py", "--examples=2", "--arg=depth=2", "--json=report.json", "--html=page.html")
    unverified = run(*check)
    assert unverified.returncode == 1
    assert "6 of 7 parts verified; `cut` (hybrid.py:52) is not recognised" in unverified.stdout
    assert "--vit-accept cut=REASON" in unverified.stdout

    accepted = run(*check, "--accept=cut=<tested> elsewhere")
    assert accepted.returncode == 0, accepted.stdout
    assert "ACCEPTED cut" in accepted.stdout and "Reason: <tested> elsewhere" in accepted.stdout
    assert "&lt;tested&gt; elsewhere" in (repo / "page.html").read_text(encoding="utf-8")
    stem, *others = json.loads((repo / "report.json").read_text())["results"][0]["parts"]
    assert [stem[key] for key in ("name", "module", "location", "status")] == ["cut", "cut", "hybrid.py:52", "accepted"]
    assert {part["status"] for part in others} == {"verified"}

    (repo / "pyproject.toml").write_text('[tool.vitspec.overrides."hybrid.py".accept]\ncut = "ours"\n')
    assert run("vitspec", "lock", "hybrid.py", "--arg=depth=2").returncode == 0
    assert run(*check).returncode == 0
    hybrid.write_text(hybrid.read_text().replace("nn.Softsign()", "nn.Tanhshrink()"))
    changed = run(*check)
    assert changed.returncode == 1 and "The accepted part `cut` computes something else" in changed.stdout


def test_the_python_functions_list_and_accept_parts(hybrid):
    with pytest.raises(AssertionError, match="`cut` .* is not recognised"):
        vitspec.assert_conforms(str(hybrid), examples=1)
    vitspec.assert_conforms(str(hybrid), examples=1, accept={"c*": "ours"})
    description = vitspec.describe(str(hybrid), accept={"cut": "ours", "neck": "gone"})
    assert [(part.name, part.status) for part in description.parts[:2]] == [
        ("cut", "accepted"),
        ("token_embed", "verified"),
    ]
    assert "UNUSED ACCEPT neck" in repr(description)


def test_an_unquoted_path_is_read_as_it_was_typed(repo):
    (repo / "pyproject.toml").write_text('[tool.vitspec.accept]\nencoder.stem.0 = "ours"\n')
    command_line = from_command_line(None, {"accept": ["tail = a=b"]})
    assert load_project().settings("any", command_line).accept == {"encoder.stem.0": "ours", "tail": "a=b"}


@pytest.mark.parametrize("text", ["stem", "stem=", "=reason"])
def test_a_flag_without_a_path_or_a_reason_is_refused(text):
    with pytest.raises(vitspec.VitspecError, match="PATH=REASON"):
        from_command_line(None, {"accept": [text]})


@pytest.mark.parametrize("table", ['accept = ["stem"]', 'accept = { stem = "" }', "accept = { stem = true }"])
def test_a_table_without_reasons_is_refused(table, repo):
    (repo / "pyproject.toml").write_text(f"[tool.vitspec]\n{table}\n")
    with pytest.raises(vitspec.VitspecError, match="reason"):
        load_project()
