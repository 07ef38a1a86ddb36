"""Whole runs of the suite on real models: sweeps, selection and exit codes."""

import re
from xml.etree import ElementTree

import pytest
from gate_samples import SCALE_BY_WIDTH, check_of, results_in, write_model

from vitspec.catalogue import CLAUSES
from vitspec.config.lock import update_lock

CONVOLUTIONAL = """
from torch import nn

def model():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 5))
"""
REMEMBERS = """
import gc, weakref
import vitspec

gc.disable()  # so that a model is freed by the suite, and never by chance
BUILT = weakref.WeakSet()

def first():
    model = vitspec.ViT(image_size=8, patch_size=4, num_classes=5, embed_dim=16, depth=2, num_heads=2)
    model.callback = model.forward  # a cycle
    BUILT.add(model)
    return model

def second():
    print(len(BUILT), file=open("alive.txt", "a"), flush=True)
    return first()
"""
UNRULY = "print('chatter'); torch.manual_seed(1); torch.set_default_dtype(torch.float16)"


def test_bad_input_gets_a_message_and_never_stops_the_other_models(repo, run):
    (repo / "syntax.py").write_text("def broken(:\n")
    (repo / "exits.py").write_text("import sys\nsys.exit(0)\n")
    (repo / "hangs.py").write_text("while True: pass\n")
    (repo / "needs.py").write_text("import not_installed_anywhere\n")
    (repo / "cnn.py").write_text(CONVOLUTIONAL)
    write_model(repo / "nans.py", ("+ self.pos_emb(", "/ 0 * 0 + self.pos_emb("))
    write_model(repo / "unruly.py", ("h.size(1), device=h.device))", f"h.size(1), device=h.device)); {UNRULY}"))
    write_model(repo / "good.py")
    (repo / "pyproject.toml").write_text('[tool.vitspec.overrides."hangs.py"]\ntime-limit = 1\n')
    expected = {
        "goood": ("error", r"no module named 'goood'. Did you mean good"),
        "syntax.py": ("error", r"syntax error at .*syntax.py:1"),
        "exits.py": ("error", r"called sys.exit\(0\) at exits.py:2"),
        "hangs.py": ("error", r"time limit of 1 s.*--vit-time-limit"),
        "needs.py": ("error", r"needs the module not_installed_anywhere"),
        "cnn:model": ("unverified", r"no attention was found"),
        "nans.py": ("fail", r"FAIL shape.output +nans.py:\d+ .*\n.*/ 0 \* 0.*\n.*NaN"),
        "unruly.py": ("pass", r"unruly.py +pass"),
        "good.py": ("pass", r"good.py +pass"),
    }
    impls = [f"--impl={impl}" for impl in expected]
    done = run("pytest", "conformance", *impls, "--vit-examples=2", "--vit-json=report.json", "-s")

    assert done.returncode == 1 and not re.search("Traceback|chatter", done.stdout), done.stdout
    results = results_in(repo / "report.json")
    for impl, (verdict, message) in expected.items():
        assert results[impl]["verdict"] == verdict and re.search(message, done.stdout), (impl, done.stdout)
    assert not (repo / ".hypothesis").exists()


def test_a_sweep_on_two_workers_gives_one_report_whatever_its_models_do(repo, run):
    pytest.importorskip("xdist")
    write_model(repo / "good.py")
    write_model(repo / "a [b]/é.py", SCALE_BY_WIDTH)
    (repo / "dies.py").write_text("import os\nos._exit(1)\n")
    verdicts = {"dies.py": "error", "./good.py": "pass", "a [b]/é.py": "fail", "missing.vit": "error"}
    reports = ["--json=out/report.json", "--junit-xml=junit.xml"]
    github = {"GITHUB_ACTIONS": "true", "GITHUB_WORKSPACE": str(repo), "GITHUB_STEP_SUMMARY": str(repo / "summary.md")}
    done = run("vitspec", "check", *verdicts, "-n2", "--examples=2", *reports, PYTEST_ADDOPTS="--no-such", **github)

    assert done.returncode == 1 and "Traceback" not in done.stdout, done.stdout
    results = results_in(repo / "out/report.json")
    assert [(impl, result["verdict"]) for impl, result in results.items()] == list(verdicts.items())
    assert all([check["id"] for check in result["checks"]] == list(CLAUSES) for result in results.values())
    assert re.findall(r"^\[(\d)/4\] ", done.stdout, re.MULTILINE) == list("1234")
    assert "--impl 'a [b]/é.py' -k scaling --vit-seed 0 --vit-examples=2" in done.stdout
    assert re.search(r"^::error file=a \[b\]/é.py,line=\d+,title=FAIL scaling.attention", done.stdout, re.MULTILINE)
    assert "4 models: 2 error" in (repo / "summary.md").read_text(encoding="utf-8")

    cases = {case.get("name"): case for case in ElementTree.parse(repo / "junit.xml").iter("testcase")}
    assert {f"{clause}[./good.py]" for clause in CLAUSES} <= set(cases)
    assert "Smallest case" in cases["scaling.attention[a [b]/é.py]"].find("failure").text
    assert cases["equivalence.forward[a [b]/é.py]"].find("failure").text.startswith("Because of scaling.attention")


def test_a_sweep_in_one_process_frees_each_model_before_it_builds_the_next(repo, run):
    (repo / "vits.py").write_text(REMEMBERS)
    done = run(
        "pytest", "conformance", "--impl=vits:first", "--impl=vits:second", "--vit-examples=2", "--vit-in-process"
    )
    assert done.returncode == 0, done.stdout
    assert (repo / "alive.txt").read_text().split()[0] == "0"


def test_the_exit_code_covers_the_selected_clauses(repo, run):
    write_model(repo / "vit.py", SCALE_BY_WIDTH)
    done = run("pytest", "conformance", "--impl", "vit.py", "-k", "shape.output", "--vit-json=report.json")
    assert done.returncode == 0 and "the selected clauses hold" in done.stdout, done.stdout
    result = results_in(repo / "report.json")["vit.py"]
    assert (result["verdict"], check_of(result, "scaling.attention")["status"]) == ("unverified", "unverified")


def test_a_call_on_the_command_line_runs_the_model_and_is_in_the_replay(repo, run):
    write_model(repo / "vit.py", SCALE_BY_WIDTH, ("forward(self, img):", "forward(self, img, step):"))
    (repo / "checks.py").write_text("def call(model, images):\n    return model(images, step=0)\n")
    done = run("vitspec", "check", "vit.py", "--vit-call=checks.py:call", "--examples=1", "-k", "scaling.attention")
    assert done.returncode == 1 and "FAIL" in done.stdout, done.stdout
    assert re.search(r"Replay.* -k scaling .*--vit-call=checks\.py:call", done.stdout), done.stdout


@pytest.mark.parametrize("selection", ["locked", "no_such_clause"])
def test_a_run_that_judges_nothing_does_not_pass(repo, run, selection):
    write_model(repo / "vit.py")
    done = run("vitspec", "check", "vit.py", "-k", selection, "--examples=2")
    assert done.returncode == 5 and "nothing has passed" in done.stdout, done.stdout


def test_tests_skipped_by_a_conftest_do_not_pass(repo, run):
    (repo / "conftest.py").write_text(
        "def pytest_collection_modifyitems(items):\n    for item in items:\n        item.add_marker('skip')\n"
    )
    done = run("pytest", "conformance", "--impl", "vitspec")
    assert done.returncode == 1 and "Not examined: 1 of 1 models" in done.stdout, done.stdout


def test_a_model_missing_from_the_lock_does_not_pass_when_strict(repo, run):
    write_model(repo / "renamed.py")
    update_lock(repo / "vitspec.lock", {"vit": {"norm_eps": 1e-6}})
    done = run("vitspec", "check", "renamed", "--strict", "-k", "locked", "--examples=2")
    assert done.returncode == 1 and "has no entry for renamed, only for vit" in done.stdout, done.stdout


def test_the_closing_line_counts_no_failure_where_there_is_none(repo, run):
    write_model(repo / "odd.py", ("+ self.pos_emb(", ".sinh() + self.pos_emb("))
    done = run("pytest", "conformance", "--impl=odd.py", "--impl=missing.vit", "--vit-examples=1", "--junit-xml=j.xml")
    closing = done.stdout.splitlines()[-1]
    assert done.returncode == 1 and "1 error" in closing and "passed" in closing and "failed" not in closing
    assert 'name="not_looked_at"' in (repo / "j.xml").read_text()
