"""`describe`, `assert_conforms` and the commands that run in this process."""

import copy
import re
import runpy

import pytest
import torch
from gate_samples import DEPRECATED, FUSED, OTHER_EPS, SCALE_BY_WIDTH, write_model
from typer.testing import CliRunner

import vitspec
from vitspec.cli import app
from vitspec.compat import hypothesis_home
from vitspec.config.lock import read_lock
from vitspec.config.settings import Settings
from vitspec.judging.run import SuiteRun


def built(path, *edits):
    return runpy.run_path(str(write_model(path, *edits)))["PatchClassifier"]()


def test_an_instance_keeps_its_weights_dtype_mode_and_hooks(tmp_path):
    model = built(tmp_path / "vit.py").to(torch.bfloat16)
    model.stack.eval()
    hook = model.register_forward_hook(lambda *_: None)
    weights, modes = copy.deepcopy(model.state_dict()), [module.training for module in model.modules()]
    vitspec.assert_conforms(model)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert [module.training for module in model.modules()] == modes
    assert list(model._forward_hooks) == [hook.id]
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_repos_own_hypothesis_tests_keep_their_folder():
    before = hypothesis_home()
    vitspec.describe("vitspec")
    assert hypothesis_home() == before


@pytest.mark.filterwarnings("error")
def test_assert_conforms_names_the_fault_unless_it_is_waived(tmp_path):
    model = built(tmp_path / "vit.py", SCALE_BY_WIDTH, DEPRECATED)
    with pytest.raises(AssertionError, match=r"FAIL scaling.attention .*vit.py:\d+") as raised:
        vitspec.assert_conforms(model)
    assert "Replay" not in str(raised.value)
    vitspec.assert_conforms(model, waive={"scaling.attention": "trained so"})


def test_bad_input_is_an_error_and_not_a_failed_assertion():
    with pytest.raises(vitspec.VitspecError, match="Did you mean scaling.attention"):
        vitspec.assert_conforms("vitspec", waive={"scaling.atention": "trained so"})
    with pytest.raises(vitspec.VitspecError, match="no_such_module"):
        vitspec.describe("no_such_module")


def test_describe_shows_stages_roles_and_findings(repo):
    write_model(repo / "described.py", SCALE_BY_WIDTH)
    done = CliRunner().invoke(app, ["describe", "described.py"])
    assert done.exit_code == 0, done.output
    for part in ("norm_eps", "blocks.0.attn.maps", "stack.N.slf_attn.w_q.weight", "FAIL scaling.attention"):
        assert part in done.output
    assert CliRunner().invoke(app, ["describe", "absent.py"]).exit_code == 1


def locked(repo, seed=0):
    (repo / "pyproject.toml").write_text(f"[tool.vitspec]\nseed = {seed}\nexamples = {seed + 1}\n")
    done = CliRunner().invoke(app, ["lock", write_model(repo / "released.py").name])
    assert done.exit_code == 0, done.output
    return read_lock(repo / "vitspec.lock")["released.py"]


def test_the_lock_does_not_depend_on_the_seed(repo):
    assert locked(repo, seed=0) == locked(repo, seed=3)


@pytest.mark.parametrize(
    ("edit", "status", "message"),
    [
        (FUSED, "passed", "the one in the lock"),
        (("F.gelu(self.w_1(rows))", "F.gelu(self.w_1(rows), approximate='tanh')"), "failed", "was gelu, and is now"),
        ((".select(1, 0))", ").mean(1)"), "failed", "was .norm, token 0, linear., and is now .norm, mean"),
        (("v, k = map", "k, v = map"), "failed", "w_vk.* play other roles"),
    ],
)
def test_the_lock_fails_only_when_the_mathematics_changes(repo, edit, status, message):
    settings = Settings(locked=locked(repo), examples=2)
    check = SuiteRun(write_model(repo / "refactored.py", edit).name, settings).check("structure.locked")
    assert check.status == status and re.search(message, check.message), check.message


def test_lock_shows_what_changed_and_writes_all_or_nothing(repo):
    write_model(repo / "locked.py", OTHER_EPS)
    lock = repo / "vitspec.lock"
    assert CliRunner().invoke(app, ["lock", "locked.py"]).output.startswith("locked.py: locked")
    lock.write_text(edited := lock.read_text().replace("1e-05", "1e-06"))

    done = CliRunner().invoke(app, ["lock", "locked.py", "absent.py"])
    assert done.exit_code == 1 and "Cannot lock absent.py, so nothing was written." in done.output
    assert lock.read_text() == edited
    assert "norm_eps: 1e-06 -> 1e-05" in CliRunner().invoke(app, ["lock", "locked.py"]).output
