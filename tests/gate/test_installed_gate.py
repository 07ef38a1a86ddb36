"""A model repo adopts the gate, with vitspec installed as its users install it."""

import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest
from gate_samples import DEPRECATED, OTHER_EPS, SCALE_BY_WIDTH, check_of, results_in, write_model

CHECKOUT = Path(__file__).parents[2]
PYPROJECT = """
[tool.pytest.ini_options]
addopts = "--their-option --hypothesis-profile=theirs"
filterwarnings = ["error"]
python_files = ["check_*.py"]

[tool.vitspec]
implementations = ["mypkg.vit"]
examples = 2
json = "report.json"
"""
CONFTEST = """
from hypothesis import Phase, settings

settings.register_profile("theirs", max_examples=1, deadline=1, phases=[Phase.explicit])

def pytest_addoption(parser):
    parser.addoption("--their-option", action="store_true")
    parser.addoption("--impl")
"""
THEIR_TEST = """
import sys

def test_untouched(request):
    assert request.config.option.impl == "theirs" and "torch" not in sys.modules
"""


def environment_without_vitspec(folder, links):
    """A fresh environment that borrows this one's packages, so that torch is not installed again."""
    venv.create(folder, symlinks=True)
    links.mkdir()
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if "vitspec" not in package.name:
            (links / package.name).symlink_to(package)
    (next(folder.glob("lib/python*/site-packages")) / "borrowed.pth").write_text(str(links))
    return folder / "bin/python"


def copy_of_the_source(folder):
    for name in ("vitspec", "conformance"):
        shutil.copytree(CHECKOUT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(CHECKOUT / name, folder)
    return folder


def wheel_of(source, run):
    done = run("build", "--wheel", "--no-isolation", source)
    assert done.returncode == 0, done.stdout
    return next(source.glob("dist/*.whl"))


def git_url_of(source):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Release"]):
        subprocess.run(["git", *identity, *command], cwd=source, check=True, capture_output=True)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_a_repo_adopts_the_gate(origin, repo, run, tmp_path):
    # Between them the two cover a flat and a src/ layout, and an environment inside and outside the repo.
    source = copy_of_the_source(tmp_path / "source")
    python = environment_without_vitspec((repo if origin == "wheel" else tmp_path) / ".venv", tmp_path / "links")
    model = Path("mypkg/vit.py" if origin == "wheel" else "src/mypkg/vit.py")

    def step(*command, exits):
        (repo / "report.json").unlink(missing_ok=True)
        # Bytecode is keyed on size and mtime in seconds, which an edit of one digit may leave as they were.
        shutil.rmtree(model.parent / "__pycache__", ignore_errors=True)
        done = run(*command, python=python)
        assert done.returncode == exits and "Traceback" not in done.stdout, done.stdout
        return done.stdout

    def result():
        return results_in(repo / "report.json")["mypkg.vit"]

    package = wheel_of(source, run) if origin == "wheel" else git_url_of(source)
    step("pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir", package, exits=0)
    shutil.rmtree(source)
    version = subprocess.run([python.with_name("vitspec"), "--version"], capture_output=True, text=True, check=True)
    assert version.stdout.startswith("vitspec ")
    assert next(python.parents[1].glob("lib/*/site-packages/vitspec/py.typed"))

    (repo / "pyproject.toml").write_text(PYPROJECT)
    (repo / "tests").mkdir()
    (repo / "tests/conftest.py").write_text(CONFTEST)
    (repo / "tests/check_theirs.py").write_text(THEIR_TEST)
    assert "1 passed" in step("pytest", "--impl", "theirs", exits=0)

    write_model(model, DEPRECATED)
    model.with_name("__init__.py").touch()
    step("pytest", "conformance", "--impl", "mypkg.vit", exits=0)
    assert result()["verdict"] == "pass" and result()["max_error"] <= 1e-9

    write_model(model, SCALE_BY_WIDTH)
    page = ["--vit-html", "report.html"] if origin == "wheel" else []
    output = step("pytest", "conformance", "--impl", "mypkg.vit", *page, exits=1)
    assert result()["cause"] == "scaling.attention"
    assert f"FAIL scaling.attention   {model.as_posix()}:" in output
    assert not page or "data:image/png" in (repo / "report.html").read_text(encoding="utf-8")

    waiver = '[tool.vitspec.waive]\n"scaling.attention" = "entraîné ainsi"\n'
    (repo / "pyproject.toml").write_text(PYPROJECT + waiver, encoding="utf-8", newline="\r\n")
    assert "Reason: entraîné ainsi" in step("vitspec", "check", exits=0)
    assert check_of(result(), "scaling.attention")["status"] == "waived" and result()["max_error"] <= 1e-9

    write_model(model)
    step("vitspec", "lock", exits=0)
    write_model(model, OTHER_EPS)
    output = step("vitspec", "check", exits=1)
    assert result()["cause"] == "structure.locked"
    assert "was 1e-06, and is now 1e-05" in output and "UNUSED WAIVER scaling.attention" in output

    assert "1 passed" in step("pytest", "--impl", "theirs", exits=0)
    made = {path.name for path in repo.iterdir()} - {".venv", ".pytest_cache", "report.html", "vitspec.lock"}
    assert made == {"pyproject.toml", "tests", model.parts[0]}
