"""`vitspec init` finds a repo's ViTs, and changes nothing that is there."""

import json
from pathlib import Path

import pytest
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
TRAINING = """open("imported", "w").close()
def train(model):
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


def test_init_and_check_gate_both_vits(scratch, run):
    done = run("vitspec", "init", "--workflow")
    assert done.returncode == 0, done.stdout
    assert "will be imported:\n  pkg.small:Small\n  pkg.vit:Net\n" in done.stdout
    line = (VIT + TRAINING).splitlines().index("train(Net())") + 1
    assert f"Not reached: train.py:Net\n  Importing it would train or download, at train.py:{line}." in done.stdout
    assert (scratch / "pyproject.toml").read_text().startswith(PROJECT) and not (scratch / "imported").exists()
    assert "vitspec check" in (scratch / ".github/workflows/vitspec.yml").read_text()

    (scratch / "src/pkg/layers.py").write_text(LAYERS.replace("self.size**-0.5", "1"))
    assert run("vitspec", "check", "-k", "scaling.attention", "--examples=1", "--json=report.json").returncode == 1
    results = json.loads((scratch / "report.json").read_text())["results"]
    assert {one["impl"]: one["cause"] for one in results} == {
        "pkg.small:Small": None,
        "pkg.vit:Net": "scaling.attention",
    }


def test_what_is_set_stays(scratch):
    text = f'{PROJECT}\n[tool.vitspec]\nimplementations = ["pkg.vit", "src/pkg/small.py:Small"]\n'
    (scratch / "pyproject.toml").write_text(text)
    (workflow := scratch / ".github/workflows/vitspec.yml").parent.mkdir(parents=True)
    workflow.write_text("ours")
    done = CliRunner().invoke(app, ["init", "--workflow"])
    assert done.exit_code == 0 and "No further class looks like a ViT" in done.output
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


def test_wrappers_and_downloads_are_not_built(repo):
    task = "class Task(nn.Module):\n    def __init__(self): self.net = Net()\n    def forward(self, x, y): ...\n"
    teacher = "class Teacher(Net):\n    def __init__(self): torch.hub.load('them', 'it')\n"
    (repo / "vit.py").write_text(VIT + task + teacher)
    assert {one.impl: bool(one.obstacle) for one in candidates(repo)} == {"vit.py:Net": False, "vit.py:Teacher": True}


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
