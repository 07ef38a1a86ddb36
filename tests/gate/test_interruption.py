"""A run that is cut short leaves no process, and no report that could be taken for a finished one."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from gate_samples import on_import, write_model

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")

STUBBORN = """import os, re, signal, subprocess, time
signal.signal(signal.SIGINT, signal.SIG_IGN), signal.signal(signal.SIGTERM, signal.SIG_IGN)
subprocess.Popen(["sleep", "999"]), subprocess.Popen(["sleep", "999"], start_new_session=True), time.sleep(1)
open("started", "w").close()
re.match("(a*)*b", "a" * 99)"""
REPORTS = {
    "report.json": '{\n  "format": 1,\n  "results": []}',
    "report.html": "<!doctype html><title>vitspec: good.py</title>",
    "junit.xml": '<?xml version="1.0" encoding="utf-8"?><testsuites name="pytest tests"/>',
}
CHECK = ["check", "good.py", "stubborn.py", "--examples=1", "--json=report.json", "--html=report.html"]


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def interrupted(repo, arguments, number):
    """The exit code and output of a command whose process group is signalled once the stubborn model hangs."""
    write_model(repo / "good.py"), write_model(repo / "stubborn.py", on_import(STUBBORN))
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("GITHUB_", "PYTEST_"))}
    # A background job starts with SIGINT ignored, and would pass that on.
    start = "import signal; signal.signal(2, signal.default_int_handler); import vitspec.__main__"
    with (repo / "output").open("w") as output:
        command = [sys.executable, "-c", start, *arguments]
        parent = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
    wait_for(lambda: (repo / "started").exists() or parent.poll() is not None)
    family = psutil.Process(parent.pid).children(recursive=True)
    assert "sleep" in [process.name() for process in family]
    os.killpg(parent.pid, number)
    code = parent.wait(60)
    wait_for(lambda: all(map(is_gone, family)))
    return code, (repo / "output").read_text()


@pytest.mark.parametrize(
    ("number", "workers", "code"),
    [("SIGINT", [], 2), ("SIGINT", ["-n2"], 2), ("SIGTERM", [], -15), ("SIGKILL", [], -9)],
)
def test_an_interrupted_check(repo, number, workers, code):
    for name, earlier in REPORTS.items():
        (repo / name).write_text(earlier)
    exit_code, output = interrupted(repo, [*CHECK, "--junit-xml=junit.xml", *workers], getattr(signal, number))
    assert exit_code == code, output
    assert [name for name in REPORTS if (repo / name).exists()] == []
    assert code != 2 or "interrupted, so no report was written" in output


@pytest.mark.parametrize("number", ["SIGINT", "SIGKILL"])
def test_an_interrupted_diff_ends_both_sides(repo, number):
    assert interrupted(repo, ["diff", "good.py", "stubborn.py"], getattr(signal, number))[0] != 0
