"""The README's commands and the docs' Python examples run."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
README = (ROOT / "README.md").read_text(encoding="utf-8")
PAGES = ["README.md", "docs/gate.md", "docs/libraries.md", "docs/porting.md", "docs/reference.md"]


def blocks(language, text=README):
    found = list(re.finditer(rf"^```{language}\n(.*?)^```$", text, re.DOTALL | re.MULTILINE))
    assert found, f"There is no {language} block."
    return found


def commands(*programs):
    lines = (shlex.split(line, comments=True) for block in blocks("sh") for line in block[1].splitlines())
    return [words for words in lines if not programs or words[0] in programs]


def run(command, folder, exits=0):
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("GITHUB_", "PYTEST_"))}
    environment = inherited | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, encoding="utf-8", timeout=600)
    assert done.returncode == exits, f"{shlex.join(command)}\n{done.stdout}{done.stderr}"
    return done.stdout


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy of the checkout, whose .venv hands over to this Python so that nothing is installed again."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in ("vitspec", "conformance", "scripts", "docs", "tests"):
        shutil.copytree(ROOT / name, folder / name)
    (python := folder / ".venv/bin/python").parent.mkdir(parents=True)
    python.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    python.chmod(0o755)
    for name in ("pyproject.toml", ".venv/installed-pyproject.toml"):
        shutil.copy(ROOT / "pyproject.toml", folder / name)
    return folder


def run_examples(page):
    """A page's blocks share their variables, top to bottom."""
    text = (ROOT / page).read_text(encoding="utf-8")
    namespace = {"__name__": "example"}
    for block in blocks("python", text):
        # Padded, so that a traceback gives the line's number in the page.
        padding = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(padding + block[1], str(ROOT / page), "exec"), namespace)
    return text


@pytest.mark.full
@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page, tmp_path, monkeypatch):
    if page == "docs/libraries.md":
        pytest.importorskip("transformers", "5.5")  # for Gemma 4
    monkeypatch.chdir(tmp_path)
    run_examples(page)


@pytest.mark.full
def test_the_tutorial_prints_what_it_shows(capsys):
    text, printed = run_examples("docs/tutorial.md"), capsys.readouterr().out
    shape_error, finding = blocks("text", text)
    for shown in (shape_error[1], finding[1]):
        assert re.search(".*".join(map(re.escape, shown.split("..."))), printed), printed


def test_no_command_of_the_readme_is_left_out():
    # tests/gate/test_installed_gate.py installs with pip, and the tests below run the rest.
    assert {words[0] for words in commands()} == {"pip", "pytest", "vitspec", "scripts/demo", "scripts/test"}


@pytest.mark.full
def test_the_scripts_run_in_a_checkout(checkout):
    (demo,), (test,) = commands("scripts/demo"), commands("scripts/test")
    assert re.search(r"^Verdict +PASS", run(demo, checkout), re.MULTILINE)
    # One light file, since the whole of tests/ would start this test again.
    assert " passed" in run([*test, "-n0", "tests/gate/test_config_table.py"], checkout)


@pytest.mark.full
def test_the_finding_is_real(checkout):
    (block,) = blocks("console")
    command, _, shown = block[1].partition("\n")
    assert shown in run(shlex.split(command.removeprefix("$ ")), checkout, exits=1)
    assert "Attention where it diverges" in (checkout / "report.html").read_text(encoding="utf-8")


@pytest.mark.full
def test_the_commands_run_in_a_model_repo(tmp_path):
    (model := tmp_path / "mypkg/vit.py").parent.mkdir()
    model.write_text((ROOT / "docs/examples/vit.py").read_text().replace("dim**-0.5", "(dim // heads) ** -0.5"))
    torch.save(runpy.run_path(str(model))["ViT"]().state_dict(), tmp_path / "model.pt")
    for command in commands("pytest", "vitspec"):
        run(command, tmp_path)
    assert {"vitspec.lock", "timm.safetensors"} <= {path.name for path in tmp_path.iterdir()}


@pytest.mark.parametrize("page", ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))])
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", (ROOT / page).read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r'(?:\]\(|src=")(?!https?:)([^)"#]+)', prose)
    assert [target for target in targets if not ((ROOT / page).parent / target).exists()] == []
