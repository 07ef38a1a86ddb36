import os
import subprocess
import sys

import pytest

# What `python -P -m` does from Python 3.11 on.
WITHOUT_THE_WORKING_DIRECTORY = (
    "import runpy, sys; del sys.path[0], sys.argv[0]; runpy.run_module(sys.argv[0], None, '__main__', True)"
)


@pytest.fixture
def repo(tmp_path, monkeypatch):
    """An empty model repo, as the working directory."""
    folder = tmp_path / "modèle repo"
    folder.mkdir()
    (folder / "pyproject.toml").touch()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def run(repo):
    """Run `python -m ...` in the repo. Like the `pytest` command, it does not put the working directory on the path."""

    def run(*arguments, python=sys.executable, **variables):
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(("GITHUB_", "PYTEST_"))}
        environment = inherited | {"OMP_NUM_THREADS": "1", "PYTHONPATH": "", "PYTHONUTF8": "1"} | variables
        return subprocess.run(
            [python, "-c", WITHOUT_THE_WORKING_DIRECTORY, *map(str, arguments)],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            timeout=600,
        )

    return run
