"""Each model runs in a process of its own: it changes no other's verdict, and what ends it is its own error."""

import importlib
import json
import os
import re
import sys
import threading
import time

import psutil
import pytest
import torch
from gate_samples import SCALE_BY_WIDTH, on_forward, on_import, results_in, with_method, write_model, write_twins
from typer.testing import CliRunner

import vitspec
from vitspec.cli import app
from vitspec.workers import launching

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
forks = pytest.mark.skipif(not launching.can_fork(), reason="workers are spawned here")

SWALLOWS = "while True:\n    try:\n        __import__('time').sleep(0.05)\n    except BaseException:\n        pass"
HOARDS = "kept = []\nwhile True: kept.append(torch.ones(2**22))"
PATCHES = (
    "F.gelu = lambda x: x * torch.sigmoid(1.702 * x)\ntorch.tainted = True\n__import__('os').environ['TAINT'] = '1'"
)
UNTAINTED = "assert not hasattr(torch, 'tainted') and 'TAINT' not in __import__('os').environ"
RECORDS_PID = "open('pid.txt', 'w').write(str(__import__('os').getpid()))"


def error_of(repo, edit, **options):
    with pytest.raises(vitspec.VitspecError) as raised:
        vitspec.describe(write_model(repo / "é.py", edit).name, **options)
    return str(raised.value)


def test_a_sweep_judges_each_model_alone_and_survives_each(repo, run):
    old, new = write_twins(repo)
    models = {
        "patches.py": (on_import(PATCHES), "pass"),
        "untainted.py": (on_import(UNTAINTED), "pass"),
        "exits.py": (on_import("__import__('os')._exit(0)"), "error"),
        "crashes.py": (on_forward("__import__('ctypes').string_at(0)"), "error"),
        "skips.py": (on_import("__import__('pytest').exit('no GPU', returncode=0)"), "error"),
        "hangs.py": (on_import(SWALLOWS), "error"),
        "prints.py": (on_forward("__import__('os').write(1, b'chatter')"), "pass"),
    }
    for name, (edit, _) in models.items():
        write_model(repo / name, edit)
    (repo / "pyproject.toml").write_text('[tool.vitspec.overrides."hangs.py"]\ntime-limit = 1\n')
    (repo / "report.json").write_text('{"format": 1, "results": []}')
    impls = [f"--impl={impl}" for impl in (old, new, *models)]
    done = run("pytest", "conformance", *impls, "--vit-examples=1", "--vit-json=report.json", "--junit-xml=j.xml", "-s")

    assert done.returncode == 1 and not re.search("Traceback|chatter|Fatal Python", done.stdout), done.stdout
    results = results_in(repo / "report.json")
    verdicts = {old: "pass", new: "fail"} | {name: verdict for name, (_, verdict) in models.items()}
    assert {impl: result["verdict"] for impl, result in results.items()} == verdicts
    assert [results[name]["architecture"]["activation"] for name in ("untainted.py", "prints.py")] == ["gelu"] * 2
    assert len(re.findall(r"^\[\d/9\] ", done.stdout, re.MULTILINE)) == 9
    assert 'failures="7"' in (repo / "j.xml").read_text()  # the fault's three clauses, and one for each error


def test_the_sides_of_a_port_and_of_a_lock_share_no_module(repo):
    old, new = write_twins(repo)
    with pytest.raises(AssertionError, match="attention scale"):
        vitspec.assert_equivalent(old, new)
    refused = CliRunner().invoke(app, ["convert", old, new, "--as-built", "-o", "out.safetensors"])
    assert refused.exit_code == 1 and "REFUSED attention scale" in refused.output
    assert CliRunner().invoke(app, ["lock", old, new]).exit_code == 0
    assert len(set(re.findall(r'\.scale" = (.*)', (repo / "vitspec.lock").read_text()))) == 2
    assert "layers" not in sys.modules


@forks
def test_a_module_that_the_caller_has_imported_does_not_stand_in_for_its_twin(repo, monkeypatch):
    old, new = write_twins(repo)
    monkeypatch.syspath_prepend(repo / "old")
    theirs = importlib.import_module("layers")
    try:
        with pytest.raises(AssertionError, match="attention scale"):
            vitspec.assert_equivalent(old, new)
    finally:
        assert sys.modules.pop("layers") is theirs


@forks
def test_a_slow_download_is_no_hang(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 3, "image_size": 32}
    transformers.ViTModel(transformers.ViTConfig(**sizes)).save_pretrained(tmp_path)
    load = transformers.ViTModel.from_pretrained
    monkeypatch.setattr(transformers.ViTModel, "from_pretrained", lambda *a, **k: time.sleep(4) or load(*a, **k))
    assert vitspec.to_reference(f"hf:{tmp_path}", time_limit=2)(torch.ones(1, 3, 32, 32)).shape == (1, 24)


def test_a_port_carries_weights_that_a_model_computes(repo):
    """They reach the parent as a piece of the trace."""
    computed = ("+ self.pos_emb(torch.arange(h.size(1), device=h.device))", "+ self.pos_emb.weight.tanh()")
    name = write_model(repo / "vit.py", computed).name
    apart, here = (vitspec.to_reference(name, in_process=choice).state_dict() for choice in (False, True))
    torch.testing.assert_close(apart, here, rtol=0, atol=0)


def test_a_side_that_dies_is_an_error_of_the_port(repo):
    write_model(repo / "good.py"), write_model(repo / "exits.py", on_forward("__import__('os')._exit(0)"))
    done = CliRunner().invoke(app, ["diff", "good.py", "exits.py"])
    assert done.exit_code == 1 and "ended the process with exit code 0" in done.output


@posix
@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (on_import("__import__('os')._exit(3)"), r"Importing é.py ended the process with exit code 3 at é.py:8 \("),
        (on_forward("__import__('ctypes').string_at(0)"), r"The forward pass .* SIGSEGV .* at é.py:65 .*string_at"),
        (on_forward("import os; os.write(2, b'bad kernel\\n'); os.abort()"), r"SIGABRT.*é.py:65.*were: bad kernel$"),
        (on_forward("import os; os.kill(os.getpid(), 9)"), r"ended by SIGKILL.*out of memory"),
        (on_forward("raise KeyboardInterrupt"), r"raised KeyboardInterrupt at é.py:65"),
        (on_forward("torch.empty(2**50)"), r"more memory than this machine can give at é.py:65"),
    ],
)
def test_a_death_names_its_cause_and_line(repo, edit, expected):
    assert re.search(expected, error_of(repo, edit))


@posix
@pytest.mark.parametrize(
    ("edit", "doing", "lines"),
    [
        (on_import(SWALLOWS), "Importing é.py", "9|10"),
        (on_forward("__import__('re').match('(a*)*b', 'a' * 99)"), "The forward pass", "65"),  # in C, holding the GIL
        (on_forward("import signal; signal.alarm(0)\nwhile True: pass"), "The forward pass", "66"),
        (on_import("try: __import__('time').sleep(9)\nexcept BaseException: pass"), "Importing é.py", "8"),
        (with_method("def train(self, mode=True):\n    while True: pass"), "The forward pass", "64"),
        (with_method("def state_dict(self, **options):\n    while True: pass"), "The model's code", "64"),
    ],
)
def test_a_hang_is_stopped_at_its_line(repo, edit, doing, lines):
    expected = rf"{doing}.* did not end within the time limit of 1 s, and was stopped at é.py:({lines}) "
    assert re.match(expected, error_of(repo, edit, time_limit=1))


@posix
@pytest.mark.parametrize(
    ("edit", "place"),
    [
        (on_import(HOARDS), "Importing é.py .* at é.py:9 "),
        (on_forward(HOARDS), "The forward pass .* at é.py:66 "),
        (on_forward("torch.ones(2**29)"), "The forward pass .* at é.py:65 "),  # 2 GB in one operator
        (on_forward("import os\nif os.fork() == 0: kept = b'x' * 10**9\n__import__('time').sleep(99)"), "The forward"),
    ],
)
def test_memory_is_limited_however_it_is_taken(repo, edit, place):
    message = error_of(repo, edit, memory_limit=0.3)
    assert re.match(place, message) and "went over the memory limit of 0.3 GB" in message


def test_what_an_import_holds_is_not_charged_to_the_run(repo):
    write_model(repo / "vit.py", on_import("LIBRARY = b'x' * 350_000_000"))
    vitspec.assert_conforms("vit.py", memory_limit=0.3, examples=1)


@posix
def test_nothing_that_a_model_starts_outlives_it(repo):
    starts = "import subprocess\nfor alone in (False, True):\n"
    starts += "    print(subprocess.Popen(['sleep', '99'], start_new_session=alone).pid, file=open('pids', 'a'))\n"
    starts += "if __import__('os').fork() == 0: pass"  # this child goes on into vitspec's own code
    vitspec.assert_conforms(write_model(repo / "vit.py", on_import(starts)).name, examples=1)
    started = [psutil.Process(pid) for pid in map(int, (repo / "pids").read_text().split()) if psutil.pid_exists(pid)]
    _, remaining = psutil.wait_procs(started, timeout=5)
    assert [process for process in remaining if process.status() != psutil.STATUS_ZOMBIE] == []


@forks
def test_a_caller_whose_thread_pool_is_running_can_fork(repo):
    large = "torch.set_num_threads(2); (torch.ones(2**22) * 2).sum()"
    before = torch.get_num_threads()
    try:
        exec(large)
        vitspec.assert_conforms(write_model(repo / "vit.py", on_import(large)).name, examples=1, time_limit=20)
    finally:
        torch.set_num_threads(before)


@posix
def test_the_limits_hold_outside_the_main_thread(repo):
    messages = []
    thread = threading.Thread(target=lambda: messages.append(error_of(repo, on_import(SWALLOWS), time_limit=1)))
    thread.start(), thread.join()
    assert "time limit of 1 s" in messages[0]


def test_a_file_may_call_vitspec_as_it_is_imported(repo):
    write_model(repo / "vit.py", on_import("__import__('vitspec').describe('vitspec')"))
    assert vitspec.describe("vit.py").architecture["activation"] == "gelu"


def test_a_spawned_worker_does_the_same(repo, monkeypatch):
    monkeypatch.setattr(launching, "can_fork", lambda: False)
    write_model(repo / "faulty.py", SCALE_BY_WIDTH, on_import("print('chatter', file=__import__('sys').__stdout__)"))
    with pytest.raises(AssertionError, match="FAIL scaling.attention +faulty.py"):
        vitspec.assert_conforms("faulty.py", examples=1)
    assert "exit code 0 at é.py:8" in error_of(repo, on_import("__import__('os')._exit(0)"))
    with pytest.raises(vitspec.VitspecError, match="cannot be sent .*--vit-in-process"):
        vitspec.describe("faulty.py", arguments={"n_heads": threading.Lock()})


@forks
@pytest.mark.parametrize(("option", "shared"), [("-x", False), ("--vit-in-process", True), ("--pdb", True)])
def test_a_conftests_setup_applies_and_a_debugger_keeps_one_process(repo, run, option, shared):
    (repo / "conftest.py").write_text(
        "import builtins, os\ndef pytest_configure():\n    builtins.PREPARED = True\n    print('pid', os.getpid())\n"
    )
    write_model(repo / "vit.py", on_import(f"assert PREPARED\n{RECORDS_PID}"))
    done = run("pytest", "conformance", "--impl=vit.py", "--vit-examples=1", "-k", "shape.output", option)
    assert done.returncode == 0, done.stdout
    assert (f"pid {(repo / 'pid.txt').read_text()}\n" in done.stdout) == shared


@pytest.mark.parametrize("workers", [[], ["-n2"]])
def test_stopping_at_the_first_failure_still_reports(repo, run, workers):
    write_model(repo / "bad.py", SCALE_BY_WIDTH), write_model(repo / "good.py")
    impls = ["--impl=bad.py", "--impl=good.py"]
    done = run("pytest", "conformance", *impls, "-x", *workers, "--vit-examples=1", "--vit-json=report.json")
    results = results_in(repo / "report.json")
    assert done.returncode in (1, 2) and results["bad.py"]["cause"] == "scaling.attention", done.stdout
    assert workers or results["good.py"]["verdict"] == "error"


@pytest.mark.parametrize(
    "command", [["pytest", "--cov=mypkg.vit"], ["coverage", "run", "--source=mypkg", "-m", "pytest"]]
)
def test_coverage_sees_the_models_lines(repo, run, command):
    write_model(repo / "mypkg/vit.py", with_method("def unused(self):\n    return 'never'"))
    done = run(*command, "conformance", "--impl=mypkg.vit", "--vit-examples=1", "-k", "shape.output")
    assert done.returncode == 0 and run("coverage", "json").returncode == 0, done.stdout
    assert "CoverageWarning" not in done.stdout
    assert json.loads((repo / "coverage.json").read_text())["files"]["mypkg/vit.py"]["missing_lines"] == [64]


@forks
def test_a_library_is_loaded_once_and_never_hides_a_checkouts_own_copy(repo, run):
    unverified = "import os, sys\nassert 'timm' not in sys.modules\n"
    marks = "import timm\nassert not hasattr(timm, 'tainted')\ntimm.tainted = True\n"
    (repo / "conftest.py").write_text(
        "import os, sys\n"
        "def note(event, arguments):\n"
        "    if event == 'exec' and getattr(arguments[0], 'co_filename', '').endswith('packages/timm/__init__.py'):\n"
        "        print('loaded', file=open('loads.txt', 'a'))\n"
        "sys.addaudithook(note)\n"
    )
    names = [write_model(repo / f"user{n}.py", on_import(unverified + marks)).name for n in range(2)]
    (repo / "fork/lib/timm").mkdir(parents=True)
    (repo / "fork/lib/timm/__init__.py").write_text("OWN = True")
    write_model(repo / "fork/vit.py", on_import(f"{unverified}sys.path.insert(0, 'fork/lib')\nfrom timm import OWN"))
    impls = [f"--impl={impl}" for impl in ("timm:test_vit", *names, "fork/vit.py")]
    done = run("pytest", "conformance", *impls, "--vit-examples=1", "-k", "shape.output")
    assert done.returncode == 0, done.stdout
    assert (repo / "loads.txt").read_text().split() == ["loaded"]
