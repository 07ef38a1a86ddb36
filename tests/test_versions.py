"""What differs between versions, and a torch on which tracing does not work."""

import json
import re
import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import vitspec
from tests.models.editable import Net
from vitspec import compat
from vitspec import torch_private as private
from vitspec.tracing import operators, promotion
from vitspec.tracing.trust import check_tracing


class Outer:
    @staticmethod
    def method():
        def inner():
            return lambda: None

        return inner


@pytest.mark.parametrize("function", [Outer.method, Outer.method(), Outer.method()(), Net.forward])
def test_a_function_has_its_qualified_name(function):
    assert compat.qualified_name(function.__code__) == function.__qualname__


CRASHES = """import faulthandler, os, sys
faulthandler.enable()
def kernel():
    print("bad kernel", file=sys.stderr, flush=True)
    os.abort()
if os.name == "posix":
    import resource
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
kernel()
"""


def test_the_stack_of_a_real_crash_is_read_and_told_from_the_last_words(tmp_path):
    script = tmp_path / "é模😀.py"  # faulthandler has an escape of another length for each of these
    script.write_text(CRASHES)
    log = subprocess.run([sys.executable, script], capture_output=True, text=True).stderr
    assert compat.dumped_frames(log) == [(str(script), 5, "kernel"), (str(script), 9, "<module>")]
    assert compat.lines_beside_dumps(log) == ["bad kernel"]


def unchanged(self, op, args, kwargs):
    return op, args, kwargs


# Each stands for a release of torch that changes one thing, most of them without raising an error.
CHANGES = {
    "not seen": [(TorchDispatchMode, "__enter__", lambda self: self), (TorchDispatchMode, "__exit__", lambda *_: None)],
    "fused attention was not written out": [(private, "FUSED_ATTENTION", None)],
    "a dropout mask was not seen": [(promotion.Float64, "rewrite", unchanged)],
    "a bias was not told apart": [(operators, "SPLITS", {})],
    "a cast to float32 was not left out": [(promotion, "WIDER", {})],
    "other numbers": [(operators, "overlay", lambda tensors, written, read: tensors[0])],
    "raised TypeError": [(torch._C, "_len_torch_dispatch_stack", None)],
}


@pytest.fixture
def unchecked():
    check_tracing.cache_clear()
    yield
    check_tracing.cache_clear()


@pytest.mark.parametrize("problem", CHANGES)
def test_a_torch_that_traces_otherwise_is_an_error(unchecked, monkeypatch, problem):
    for change in CHANGES[problem]:
        monkeypatch.setattr(*change)
    expected = rf"Tracing cannot be trusted on torch {re.escape(torch.__version__)}, .*{problem}"
    for use in (vitspec.assert_conforms, vitspec.to_reference):
        with pytest.raises(vitspec.VitspecError, match=expected):
            use(Net())


def test_a_failure_to_switch_compilation_off_is_not_the_models_crash(monkeypatch):
    pytest.importorskip("torch._dynamo")
    check_tracing()
    monkeypatch.setattr(torch.compiler, "set_stance", lambda: None, raising=False)
    with pytest.raises(vitspec.VitspecError, match="Tracing cannot be trusted .* switching off torch.compile"):
        vitspec.assert_conforms(Net)


@pytest.mark.parametrize(
    ("setter", "usual", "other"),
    [
        (torch.use_deterministic_algorithms, False, True),
        (torch.set_default_dtype, torch.float32, torch.bfloat16),
        (torch.set_default_device, None, "meta"),
        (torch.set_grad_enabled, True, False),
    ],
)
def test_no_setting_of_the_users_is_taken_for_a_broken_torch(unchecked, setter, usual, other):
    setter(other)
    try:
        assert check_tracing() is None
    finally:
        setter(usual)


def test_a_torch_of_an_unknown_version_is_judged_by_what_it_does(unchecked, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "9.0.0")
    vitspec.assert_conforms(Net(), examples=1)


def test_a_torch_that_lacks_private_api_is_each_models_error(tmp_path):
    (tmp_path / "conftest.py").write_text("import torch\ndel torch.utils._python_dispatch.TorchDispatchMode\n")
    command = [sys.executable, "-m", "pytest", "conformance", "--impl=vitspec", "--vit-json=report.json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    (result,) = json.loads((tmp_path / "report.json").read_text())["results"]
    assert (done.returncode, result["verdict"]) == (1, "error")
    assert re.match("Tracing cannot be trusted on torch .*TorchDispatchMode", result["error"])
