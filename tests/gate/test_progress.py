"""A terminal shows what is being done to a model. A log gets none of it."""

import os
import re
import subprocess
import sys
from contextlib import suppress

import pytest
from gate_samples import write_model

pty = pytest.importorskip("pty", reason="needs a POSIX terminal")

STATUS = re.compile(r"\x1b7\x1b\[\?7l(.*?)\x1b\[K\x1b\[\?7h\x1b8")
IN_PYTHON = "import vitspec; vitspec.assert_conforms(vitspec.ViT(8, 4, embed_dim=16, depth=1, num_heads=2))"


def on_a_terminal(*arguments):
    ours, theirs = pty.openpty()
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
    with subprocess.Popen(
        [sys.executable, *arguments], stdout=theirs, stderr=theirs, env=inherited | {"TERM": "xterm"}
    ) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # Linux tells so that the other end has closed
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert process.returncode == 0, shown.decode()
    return shown.decode()


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (("-m", "pytest", "conformance", "--impl", "vit.py", "--vit-examples", "1"), "vit.py"),
        (("-c", IN_PYTHON), "ViT"),
    ],
    ids=["pytest", "python"],
)
def test_each_clause_is_shown_and_the_line_is_left_empty(repo, arguments, name):
    write_model(repo / "vit.py")
    *steps, last = STATUS.findall(on_a_terminal(*arguments))
    assert any(re.match(rf"\[\d+ s\] {name}: .*(shape|scaling|equivalence)\.", step) for step in steps)
    assert last == ""


def test_a_log_gets_no_status_line(repo, run):
    done = run("vitspec", "describe", write_model(repo / "vit.py").name, TERM="xterm")
    assert done.returncode == 0 and "\x1b" not in done.stdout
