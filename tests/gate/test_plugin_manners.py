"""What the plugin does to runs that are not vitspec's, and the command's answers that need no model."""

import pytest
from typer.testing import CliRunner

from vitspec.cli import app

OWN_OPTION = 'def pytest_addoption(parser):\n    parser.addoption("--impl")\n'
LIGHT_TEST = """
import sys

def test_nothing_heavy_is_loaded(request):
    assert request.config.getoption("impl", "theirs") == "theirs"
    loaded = sorted(name.removeprefix("vitspec.") for name in sys.modules if name.startswith("vitspec."))
    assert loaded == ["catalogue", "config", "config.kinds", "config.settings", "errors", "plugin"]
    assert not {"torch", "rich", "hypothesis", "matplotlib"} & set(sys.modules)
"""


@pytest.mark.parametrize("folder", ["tests", "conformance"])
@pytest.mark.parametrize("option", [[], ["--impl", "theirs"]])
def test_a_repos_own_tests_and_option_are_untouched(repo, run, folder, option):
    (repo / folder).mkdir()
    (repo / folder / "test_light.py").write_text(LIGHT_TEST)
    (repo / folder / "conftest.py").write_text(OWN_OPTION if option else "")
    # Without the other plugins installed here, which may import what they like.
    done = run("pytest", folder, *option, "-p", "vitspec", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ("", [], "No implementation is named."),
        ("[tool.vitspec]\nsede = 1", ["--impl=a"], "Did you mean seed?"),
        ("", ["--impl", "a", "--vit-examples", "0"], "examples must be a whole number above 0"),
    ],
)
def test_a_wrong_setup_is_one_message(repo, run, table, options, message):
    (repo / "pyproject.toml").write_text(table)
    done = run("pytest", "conformance", *options)
    assert done.returncode == 4 and message in done.stdout and "Traceback" not in done.stdout, done.stdout


def test_a_model_named_without_the_suite_is_not_passed_over(repo, run):
    (repo / "test_theirs.py").write_text("def test_sum():\n    assert 1 + 1 == 2\n")
    done = run("pytest", "--vit-impl", "mypkg.vit")
    assert done.returncode == 4 and "needs the suite to be named" in done.stdout, done.stdout


def test_a_name_that_the_locale_cannot_hold_is_one_message(repo, run):
    (repo / "pyproject.toml").write_text('[tool.vitspec]\nimplementations = ["modèle.py"]', encoding="utf-8")
    done = run("vitspec", "check", LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert done.returncode == 4 and "Set PYTHONUTF8=1" in done.stdout, done.stdout


def test_impl_reaches_vitspec_past_a_repos_own_folder(repo, run):
    (repo / "conformance").mkdir()
    done = run("pytest", "conformance", "--impl", "a", "--vit-arg", "depth")
    assert done.returncode == 4 and "KEY=VALUE" in done.stdout, done.stdout


@pytest.mark.parametrize("file", ["pyproject.toml", "vitspec.lock"])
def test_a_broken_file_stops_the_gate_with_its_line(repo, run, file):
    (repo / file).write_text("# first\nformat = = 1\n")
    done = run("vitspec", "check", "mypkg.vit")
    assert done.returncode == 4 and f"{file} is not valid TOML" in done.stdout and "line 2" in done.stdout, done.stdout


def test_help_and_version():
    runner = CliRunner()
    assert runner.invoke(app, ["--version"]).output.startswith("vitspec 0.")
    assert all(command in runner.invoke(app, ["--help"]).output for command in ("check", "describe", "lock"))
    assert "--strict" in runner.invoke(app, ["check", "--help"]).output
