import pytest
from typer.testing import CliRunner

from vitspec.cli import app


@pytest.fixture
def vitspec_command(tmp_path, monkeypatch):
    """Run the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
