"""A report or an output replaces only an earlier one."""

import sys

import pytest
import torch
from gate_samples import on_import, passing, results_in, write_model
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from vitspec.cli import app
from vitspec.config.lock import update_lock
from vitspec.destinations import is_report
from vitspec.reporting.html import html_report
from vitspec.reporting.json_report import json_report

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads are noticed only on Linux")


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path: path.read_bytes() for path in files}


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        (["--html", "mypkg/vit.py"], "a source file"),
        (["--json", "mypkg/../mypkg/__init__.py"], "a source file"),
        (["--junit-xml", "link.xml"], "a source file"),
        (["--json", "pyproject.toml"], "a file of settings"),
        (["--html", "vitspec.lock"], "a lock file"),
        (["--json", "weights.pt"], "a checkpoint"),
        (["--json", "checkpoint-best"], "a binary file"),
        (["--json", "small.json", "--arg", "config=small.json"], "a file that this run reads"),
        (["hf:./saved", "--json", "saved/config.json"], "a file that this run reads"),
        (["--json", "report", "--html", "./report"], "Two reports"),
    ],
)
def test_a_report_never_replaces_the_users_files(repo, run, options, kind):
    write_model(repo / "mypkg/vit.py"), (repo / "mypkg/__init__.py").touch(), (repo / "saved").mkdir()
    (repo / "link.xml").symlink_to("mypkg/vit.py")
    update_lock(repo / "vitspec.lock", {"mypkg.vit": {"norm_eps": 1e-6}})
    for name in ("weights.pt", "checkpoint-best"):
        torch.save({"bias": torch.ones(1)}, repo / name)
    for name in ("small.json", "saved/config.json"):
        (repo / name).write_text("{}")
    before = contents(repo)
    done = run("vitspec", "check", "mypkg.vit", *options)
    assert done.returncode == 4 and kind in done.stdout and "Traceback" not in done.stdout, done.stdout
    assert contents(repo) == before


def test_a_report_named_in_the_settings_is_held_to_the_same(repo, run):
    (repo / "pyproject.toml").write_text('[tool.vitspec]\nimplementations = ["vit.py"]\njson = "vitspec.lock"\n')
    assert run("pytest", "conformance").returncode == 4 and not (repo / "vitspec.lock").exists()


@linux
def test_a_file_that_the_model_reads_is_kept_and_any_other_is_replaced(repo, run):
    write_model(repo / "vit.py", on_import("open('labels.xml').read(), open('labels.html').read()"))
    for name in ("labels.xml", "labels.html", "report.json"):
        (repo / name).write_text("precious")
    reports = ["--junit-xml=labels.xml", "--html=labels.html", "--json=report.json"]
    done = run("vitspec", "check", "vit.py", "--examples=1", *reports)
    assert done.returncode == 4 and done.stdout.count("was read during this run") == 2, done.stdout
    assert (repo / "labels.xml").read_text() == (repo / "labels.html").read_text() == "precious"
    assert results_in(repo / "report.json")["vit.py"]["verdict"] == "pass"


def test_each_report_is_known_as_one(repo, run):
    (repo / "json").write_text(json_report([passing()]))
    (repo / "html").write_text(html_report([], ()), encoding="utf-8")
    run("pytest", "--junit-xml=junit")
    assert [is_report(repo / name) for name in ("json", "html", "junit", "pyproject.toml")] == [True] * 3 + [False]


def convert(*options):
    return CliRunner().invoke(app, ["convert", *options, "--force"])


@pytest.mark.parametrize("output", ["a.safetensors", "link.safetensors"])
def test_convert_never_replaces_its_checkpoint(repo, output):
    save_file({"bias": torch.ones(1)}, "a.safetensors"), (repo / "link.safetensors").symlink_to("a.safetensors")
    before = contents(repo)
    done = convert("vitspec", "vitspec", "--weights", "a.safetensors", "-o", output)
    assert (done.exit_code, contents(repo)) == (4, before) and "a file that this run reads" in done.output


def test_convert_follows_no_link_to_a_source_file(repo):
    (repo / "out.safetensors").symlink_to(write_model(repo / "vit.py"))
    done = convert("vitspec", "vitspec", "--as-built", "-o", "out.safetensors")
    assert done.exit_code == 4 and "a source file" in done.output


def test_convert_never_replaces_the_weights_of_a_saved_folder(repo):
    (repo / "saved").mkdir(), save_file({"bias": torch.ones(1)}, "saved/model.safetensors")
    done = convert("hf:./saved", "vitspec", "-o", "saved/model.safetensors")
    assert done.exit_code == 4 and "a file that this run reads" in done.output


@linux
def test_convert_never_replaces_what_a_constructor_loads(repo):
    write_model(repo / "vit.py")
    assert convert("vit.py", "vit.py", "--as-built", "-o", "a.safetensors").exit_code == 0
    (repo / "trained.py").write_text(
        "from safetensors.torch import load_file\nfrom vit import PatchClassifier\n"
        "model = PatchClassifier()\nmodel.load_state_dict(load_file('a.safetensors'))\n"
    )
    before = (repo / "a.safetensors").stat().st_ino
    done = convert("trained.py:model", "vit.py", "-o", "a.safetensors")
    assert done.exit_code == 4 and "was read during this run" in done.output
    assert (repo / "a.safetensors").stat().st_ino == before and load_file("a.safetensors")
