from inspect import signature

import pytest
from typer.testing import CliRunner

from vitspec.cli import app


@pytest.fixture
def vitspec_command(tmp_path, monkeypatch):
    """Run the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    apart = {"mix_stderr": False} if "mix_stderr" in signature(CliRunner).parameters else {}  # click 8.1
    return lambda *arguments: CliRunner(**apart).invoke(app, list(map(str, arguments)), catch_exceptions=False)
