"""`vitspec init` finds a repo's ViTs, and changes nothing that is there."""

import cProfile
import json
import os
import pstats
import stat
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from vitspec.cli import app
from vitspec.compat import tomllib
from vitspec.onboarding.gate_files import add_implementations
from vitspec.onboarding.survey import candidates

MODELS = Path(__file__).parents[1] / "models"
VIT = (MODELS / "editable.py").read_text()
LAYERS, _, NET = VIT.partition("class Net")
RESNET = """from torch import nn
open("imported", "w").close()
class ResNet(nn.Module):
    def __init__(self): self.conv, self.probabilities = nn.Conv2d(3, 8, 3), nn.Softmax(-1)
    def forward(self, x): return self.probabilities(x + self.conv(x))
"""
TRAINING = """def train(model):
    while True: model(torch.randn(1, 3, 16, 16)).sum().backward()
train(Net())
"""
PROJECT = (
    '# Ours.\n[project]\nname = "pkg"  # for now\n\n[tool.ruff]\nline-length   = 99\n\n# On builds.\n[build-system]\n'
)


@pytest.fixture
def scratch(repo):
    files = {
        "pyproject.toml": PROJECT,
        "src/pkg/__init__.py": "",
        "src/pkg/layers.py": LAYERS,
        "src/pkg/vit.py": f"from pkg.layers import *\nclass Net{NET}",
        "src/pkg/small.py": VIT.replace("class Net", "class Small"),
        "src/pkg/resnet.py": RESNET,
        "train.py": VIT + TRAINING,
        "tests/test_vit.py": VIT,
        "env/pyvenv.cfg": "",
        "env/lib/vit.py": VIT,
    }
    for name, text in files.items():
        (repo / name).parent.mkdir(parents=True, exist_ok=True)
        (repo / name).write_text(text)
    return repo


def test_a_vit_with_no_softmax_is_a_candidate(repo):
    (repo / "linear.py").write_text(VIT.replace("scores.softmax(-1)", "scores.relu()"))
    assert [candidate.impl for candidate in candidates(repo)] == ["linear.py:Net"]


def test_init_and_check_gate_both_vits(scratch, run):
    done = run("vitspec", "init", "--workflow")
    assert done.returncode == 0, done.stdout
    assert "will be imported:\n  train.py:Net\n  pkg.small:Small\n  pkg.vit:Net\n" in done.stdout
    line = (VIT + TRAINING).splitlines().index("train(Net())") + 1
    assert f"Not reached: train.py:Net\n  Importing train.py starts training at train.py:{line - 1}" in done.stdout
    assert f"Put the statement at train.py:{line} (`train(Net())`)" in done.stdout
    assert (scratch / "pyproject.toml").read_text().startswith(PROJECT) and not (scratch / "imported").exists()
    assert "vitspec check" in (scratch / ".github/workflows/vitspec.yml").read_text()

    (scratch / "src/pkg/layers.py").write_text(LAYERS.replace("self.size**-0.5", "1"))
    assert run("vitspec", "check", "-k", "scaling.attention", "--examples=1", "--json=report.json").returncode == 1
    results = json.loads((scratch / "report.json").read_text())["results"]
    assert {result["impl"]: result["cause"] for result in results} == {
        "pkg.small:Small": None,
        "pkg.vit:Net": "scaling.attention",
    }


def test_what_is_set_stays(scratch):
    text = f'{PROJECT}\n[tool.vitspec]\nimplementations = ["pkg.vit", "src/pkg/small.py:Small"]\n'
    (scratch / "pyproject.toml").write_text(text)
    (workflow := scratch / ".github/workflows/vitspec.yml").parent.mkdir(parents=True)
    workflow.write_text("ours")
    done = CliRunner().invoke(app, ["init", "--workflow"])
    assert done.exit_code == 0 and "will be imported:\n  train.py:Net\nNot reached" in done.output
    assert ((scratch / "pyproject.toml").read_text(), workflow.read_text()) == (text, "ours")


def test_a_dry_run_imports_and_writes_nothing(scratch):
    (scratch / "src/pkg/__init__.py").write_text('open("imported", "w").close()')
    done = CliRunner().invoke(app, ["init", "--dry-run", "--workflow"])
    assert done.exit_code == 0 and "pkg.vit:Net" in done.output
    assert (scratch / "pyproject.toml").read_text() == PROJECT
    assert not (scratch / "imported").exists() and not (scratch / ".github").exists()


def test_a_repo_without_a_vit(repo):
    (repo / "resnet.py").write_text(RESNET)
    (repo / "broken.py").write_text("class (")
    done = CliRunner().invoke(app, ["init"])
    assert done.exit_code == 1 and "Not reached: broken.py" in done.output and "nothing was written" in done.output
    assert not (repo / "pyproject.toml").read_text()


def test_a_trainer_is_passed_over_for_the_vit_in_it(repo):
    task = "class Task(nn.Module):\n    def __init__(self): self.net = Net()\n    def forward(self, x, y): ...\n"
    (repo / "vit.py").write_text(VIT + task)
    assert [candidate.impl for candidate in candidates(repo)] == ["vit.py:Net"]


def test_a_name_means_the_class_of_the_module_that_it_is_imported_from(repo):
    (repo / "layers.py").write_text(LAYERS)
    (repo / "convolutions.py").write_text("class Layer(nn.Module): ...")
    (repo / "vit.py").write_text(f"from layers import Layer\nclass Net{NET}")
    (repo / "cnn.py").write_text(f"from convolutions import Layer\nclass Net{NET}")
    assert [candidate.impl for candidate in candidates(repo)] == ["vit.py:Net"]


def test_no_unrelated_file_crashes_it(repo):
    cell = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    notebook = {"cells": [], "metadata": {}, "nbformat": 4, "nbformat_minor": 4}
    deep = " + ".join(["x"] * 5000)
    odd = {
        "sum.py": f"def f(x): return {deep}",
        "base.py": f"class A({' + '.join(['x'] * 700)}): ...",
        "brackets.py": "(" * 500 + ")" * 500,
        "signs.py": "-" * 100_000 + "1",
        "null.py": "x = 1\0",
        "latin.py": "x = 'é'".encode("latin-1"),
        "coding.py": "# coding: no-such\n",
        "rot.py": "# coding: hex\nx",
        "wide.py": "x = 1".encode("utf-16"),
        os.fsdecode(b"caf\xe9.py"): VIT,
        "[bold]name[red].py": "def (",
        "float.ipynb": json.dumps(notebook | {"nbformat": 4.0}),
        "future.ipynb": json.dumps(notebook | {"nbformat": 9}),
        "nested.ipynb": "[" * 100_000,
        "no source.ipynb": json.dumps(notebook | {"cells": [cell | {"source": None}, 3]}),
        "deep.ipynb": json.dumps(notebook | {"cells": [cell | {"source": deep}]}),
        "null.ipynb": json.dumps(notebook | {"cells": [cell | {"source": "x\0 = '\ud800'"}]}),
        "binary.ipynb": b"\xff\xfe\0",
    }
    for name, content in odd.items():
        (repo / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    (repo / "loop.py").symlink_to("loop.py")
    (repo / "around").symlink_to(".")
    (repo / "dangling.py").symlink_to("nowhere")
    (repo / "folder.py").mkdir()
    (repo / "closed").mkdir(mode=0)
    (repo / "secret.py").touch(mode=0)
    os.mkfifo(repo / "pipe.py")
    (repo / "vit.py").write_text(VIT)
    done = CliRunner().invoke(app, ["init", "--dry-run"])
    assert done.exit_code == 0 and "will be imported:\n  vit.py:Net\nNot reached" in done.output, done.exception
    assert all(f"Not reached: {name}\n" in done.output for name in ("signs.py", "null.py", "nested.ipynb", "wide.py"))
    assert CliRunner().invoke(app, ["init"]).exit_code == 0


def test_the_survey_of_a_repo_grows_no_faster_than_the_repo(tmp_path):
    def calls(count):
        (folder := tmp_path / str(count)).mkdir()
        for number in range(count):
            (folder / f"layers_{number}.py").write_text(LAYERS)
            (folder / f"vit_{number}.py").write_text(f"from layers import *\nclass Net{NET}")
        with cProfile.Profile() as profile:
            assert len(candidates(folder)) == count
        return pstats.Stats(profile).total_calls

    assert calls(60) < 11 * calls(6)


def test_in_a_monorepo_the_workflow_goes_to_the_top(repo, monkeypatch):
    (repo / ".git").mkdir()
    for folder in ("models/vision", "audio #2"):
        (repo / folder).mkdir(parents=True)
        (repo / folder / "pyproject.toml").write_text('[tool.vitspec]\nimplementations = ["vit.py"]\n')
        monkeypatch.chdir(repo / folder)
        assert CliRunner().invoke(app, ["init", "--workflow"]).exit_code == 0
        assert not (repo / folder / ".github").exists()
    jobs = [
        yaml.safe_load(path.read_text())["jobs"]["conformance"] for path in sorted(repo.glob(".github/workflows/*"))
    ]
    assert [job["defaults"]["run"]["working-directory"] for job in jobs] == ["audio #2", "models/vision"]
    assert jobs[0]["steps"][-1]["with"]["path"] == "audio #2/vitspec.html\naudio #2/vitspec.json\n"


def test_a_private_pyproject_behind_a_link_stays_so(tmp_path):
    (target := tmp_path / "shared.toml").write_text(PROJECT)
    target.chmod(0o600)
    (link := tmp_path / "pyproject.toml").symlink_to(target)
    add_implementations(link, ["vit.py"])
    assert link.is_symlink() and stat.S_IMODE(target.stat().st_mode) == 0o600 and "vit.py" in target.read_text()


@pytest.mark.parametrize(
    "before",
    [
        PROJECT,
        PROJECT.rstrip(),
        "\ufeff" + PROJECT.replace("\n", "\r\n"),
        f"{PROJECT}[tool.vitspec]\nseed = 3  # lucky\n",
        f'{PROJECT}[tool.vitspec.waive]\n"structure.norm" = "ours"\n',
        "[tool]\nvitspec.seed = 3\n",
        "[tool]\nvitspec = { seed = 3 }\n",
        "tool = { ruff = { fix = true } }\n",
        "tool.ruff.fix = true\n",
    ],
)
def test_the_table_is_added_to_any_layout(before, tmp_path):
    (path := tmp_path / "pyproject.toml").write_bytes(before.encode())
    add_implementations(path, ['a "b".py', "c"])
    after, expected = path.read_bytes().decode(), tomllib.loads(before.lstrip("\ufeff"))
    expected.setdefault("tool", {}).setdefault("vitspec", {})["implementations"] = ['a "b".py', "c"]
    assert tomllib.loads(after.lstrip("\ufeff")) == expected
    assert all(line in after for line in before.splitlines(keepends=True) if "{" not in line)
    assert ("\r\n" in before) == (after.count("\r\n") == after.count("\n"))
