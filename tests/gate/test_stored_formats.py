"""Files that users have stored keep working. Never rewrite those in stored/: add a migration, and a newer file.

Those named after a commit were written by it, for the models in stored/released.py.
"""

import json
from dataclasses import dataclass, fields, replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import vitspec
from tests.gate.stored import released
from tests.models.catalogue import VARIANTS
from tests.models.variants import Variant
from vitspec.config.lock import read_lock
from vitspec.config.settings import Settings
from vitspec.destinations import is_report
from vitspec.judging.run import SuiteRun
from vitspec.recovery.facts import default_facts, flatten
from vitspec.reference.parts import MlpSpec
from vitspec.reporting.json_report import json_report

STORED = Path(__file__).parent / "stored"
FORMAT_1 = read_lock(STORED / "format-1.lock")
LOCK = read_lock(STORED / "7956195.lock")
MODELS = ("rotary", "pooled", "distilled")


def against(locked, name="rotary"):
    return SuiteRun(getattr(released, name), Settings(examples=1, locked=locked)).check("structure.locked")


@pytest.mark.parametrize("name", ["plain", "sincos_2d", "attention_pool", "many_at_once"])
def test_a_lock_of_format_1_still_holds(name):
    suite_run = SuiteRun(Variant, Settings(VARIANTS[name], examples=1, locked=FORMAT_1[name]))
    assert suite_run.check("structure.locked").status == "passed"


@pytest.mark.parametrize("name", MODELS)
def test_a_released_lock_holds_and_would_be_written_again(name):
    locked = LOCK[f"released:{name}"]
    assert against(locked, name).status == "passed"
    assert SuiteRun(getattr(released, name), Settings()).fingerprint() == pytest.approx(locked, abs=1e-3)


def test_a_released_lock_holds_though_it_is_too_shallow_for_the_late_blocks():
    locked = read_lock(STORED / "01e12f8.lock")["released:late_norms"]
    assert against(locked, "late_norms").status == "passed"
    assert against({**locked, "blocks.2.mlp.activation": "relu"}, "late_norms").status == "failed"


def test_an_absent_key_reads_as_its_default():
    def without(*keys):
        return {key: fact for key, fact in LOCK["released:rotary"].items() if key not in keys}

    assert against(without("blocks.0.attn.masked", "blocks.0.mlp_residual.norm.unbiased")).status == "passed"
    changed = against(without("blocks.0.mlp.gated"))
    assert changed.status == "failed" and "blocks.0.mlp.gated was" in changed.message


def test_a_new_field_changes_no_fact_while_it_has_its_default():
    @dataclass(frozen=True)
    class Later(MlpSpec):
        experts: int = 1

    def with_mlp(**added):
        mlp = Later(**{one.name: getattr(block.mlp, one.name) for one in fields(block.mlp)}, **added)
        return replace(architecture, blocks=(replace(block, mlp=mlp),))

    architecture = vitspec.to_reference(released.rotary()).architecture
    (block,) = architecture.blocks
    assert flatten(with_mlp()) == flatten(architecture)
    assert flatten(with_mlp(experts=4)) == {**flatten(architecture), "blocks.0.mlp.experts": 4}
    assert default_facts(with_mlp(experts=4))["blocks.0.mlp.experts"] == 1


def keys_in(item, path=""):
    if isinstance(item, dict):
        return {path, *(key for name, inner in item.items() for key in keys_in(inner, f"{path}/{name}"))}
    return {path}.union(*(keys_in(inner, path) for inner in item)) if isinstance(item, list) else {path}


def test_a_report_holds_all_that_a_released_one_did():
    stored = json.loads((STORED / "7956195.json").read_text())
    results = [SuiteRun(result["impl"], Settings()).run() for result in stored["results"]]
    fresh = json.loads(json_report(results))
    assert is_report(STORED / "7956195.json")
    assert fresh["format"] == stored["format"] and keys_in(stored) <= keys_in(fresh)
    for before, now in zip(stored["results"], fresh["results"], strict=True):
        for key in ("verdict", "cause", "headline", "architecture", "variants", "diverges"):
            assert now[key] == before[key]
        assert [(one["name"], one["shape"]) for one in now["stages"]] == [
            (one["name"], one["shape"]) for one in before["stages"]
        ]
        statuses = {check["id"]: check["status"] for check in now["checks"]}
        assert all(statuses[check["id"]] == check["status"] for check in before["checks"])


@pytest.mark.parametrize("name", ["ViT", *MODELS])
def test_a_released_state_dict_loads_and_gives_the_same_logits(name):
    stored = load_file(STORED / "7956195.safetensors")
    model = vitspec.ViT(**released.REFERENCE) if name == "ViT" else vitspec.to_reference(getattr(released, name)())
    start = f"{name}/state/"
    model.load_state_dict({key.removeprefix(start): one for key, one in stored.items() if key.startswith(start)})
    torch.testing.assert_close(model.eval()(stored["images"]), stored[f"{name}/logits"])
