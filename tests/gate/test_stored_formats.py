"""Files that users have stored keep working. Never rewrite those in stored/: add a migration, and a newer file.

Those named after a commit were written by it, for the models in stored/*.py and tests/models/families.
"""

import importlib
import json
from dataclasses import dataclass, fields, replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import vitspec
from tests.gate.stored import released, released_parts, signed
from tests.models.catalogue import VARIANTS
from tests.models.editable import Net
from tests.models.families.edits import LEGITIMATE, legitimate, source
from tests.models.variants import Variant
from vitspec.config.lock import BEHAVIOUR, SECOND_SIZE, read_lock
from vitspec.config.settings import Settings
from vitspec.destinations import is_report
from vitspec.implementations.loading import load
from vitspec.judging.run import SuiteRun
from vitspec.recovery.facts import default_facts, facts_of
from vitspec.reference.parts import BranchSpec, MlpSpec
from vitspec.reporting.json_report import json_report

STORED = Path(__file__).parent / "stored"
FORMAT_1 = read_lock(STORED / "format-1.lock")
LOCK = read_lock(STORED / "7956195.lock")
MODELS = ("rotary", "pooled", "distilled")
PARTS_LOCK = read_lock(STORED / "01e12f8-parts.lock")
STATES = json.loads((STORED / "01e12f8-states.json").read_text())
# For each family, a change that leaves it a sound model, and words of the message that it must get.
CHANGED = {
    "autoencoder": (legitimate("autoencoder", ("8 * heads", "12 * heads")), "blocks.3.attn.head_size was 8"),
    "class_attention": (legitimate("class_attention", ("talking=True", "talking=False")), "attn.mix_logits_bias"),
    "clip": (LEGITIMATE["clip-table-before-every-block"], "before.0.step was absent"),
    "decomposed": (legitimate("decomposed", ("k.mT + bias", "k.mT")), "attn.offset_keys"),
    "dense": (LEGITIMATE["dense-pixel-shuffle"], "readouts.0.0.reads"),
    "parallel": (LEGITIMATE["parallel-a-norm-for-each-branch"], "`blocks.N.norm.bias` play other roles"),
    "pooled": (LEGITIMATE["pooled-by-averaging"], "was convolution, and is now map pooling"),
    "recent": (LEGITIMATE["recent-interleaved-rotation"], "`blocks.N.attention.qkv.bias` play other roles"),
    "shifted": (LEGITIMATE["shifted-cosine-attention"], "attn.scale was 0.288675"),
    "signal": (legitimate("signal", ("patch).transpose(1, 2)", "patch).movedim(1, 3)")), "`embed.weight` play other"),
    "stem": (LEGITIMATE["stem-group-norm-and-average-pooling"], "was batch norm, and is now group norm"),
    "strided": (LEGITIMATE["strided-learned-temperature"], "attn.scale was 0.288675"),
}


def lock_check(target, locked, **settings):
    return SuiteRun(target, Settings(examples=1, locked=locked, **settings)).check("structure.locked")


def against(locked, name="rotary"):
    return lock_check(getattr(released, name), locked)


def model_class(name):
    if name == "talking_heads":
        return released_parts.talking_heads
    return importlib.import_module(f"tests.models.families.{name}").Net


@pytest.mark.parametrize("name", ["plain", "sincos_2d", "attention_pool", "many_at_once"])
def test_a_lock_of_format_1_still_holds(name):
    suite_run = SuiteRun(Variant, Settings(VARIANTS[name], examples=1, locked=FORMAT_1[name]))
    assert suite_run.check("structure.locked").status == "passed"


@pytest.mark.parametrize("name", MODELS)
def test_a_released_lock_holds_and_would_be_written_again(name):
    locked = LOCK[f"released:{name}"]
    assert against(locked, name).status == "passed"
    again = SuiteRun(getattr(released, name), Settings()).fingerprint()
    facts = {key: fact for key, fact in again.items() if not key.startswith((BEHAVIOUR, SECOND_SIZE))}
    assert facts == pytest.approx({**locked, "limits": "none"}, abs=1e-3)


@pytest.mark.parametrize("name", signed.MODELS)
def test_signatures_of_another_torch_hold_and_are_compared(name):
    locked = read_lock(STORED / "torch-2.5.lock")[name]
    assert lock_check(signed.MODELS[name], locked, accept=signed.ACCEPT).status == "passed"
    digest, number = locked["behaviour.output"].split()
    moved = {**locked, "behaviour.output": f"{digest} {float(number) + 1e-4:.9f}"}
    assert lock_check(signed.MODELS[name], moved, accept=signed.ACCEPT).status == "failed"


def test_a_released_lock_holds_though_it_is_too_shallow_for_the_late_blocks():
    locked = read_lock(STORED / "01e12f8.lock")["released:late_norms"]
    assert against(locked, "late_norms").status == "passed"
    assert against({**locked, "blocks.2.mlp.activation": "relu"}, "late_norms").status == "failed"


@pytest.mark.parametrize("name", STATES)
def test_a_family_passes_its_released_lock(name):
    check = lock_check(model_class(name), PARTS_LOCK[name])
    assert check.status == "passed", check.message


@pytest.mark.full
@pytest.mark.parametrize("name", CHANGED)
def test_a_changed_family_fails_its_released_lock(name, tmp_path):
    edit, words = CHANGED[name]
    (tmp_path / "net.py").write_text(source(edit))
    check = lock_check(f"{tmp_path / 'net.py'}:Net", PARTS_LOCK[name])
    assert check.status == "failed" and words in check.message, check.message


def test_heads_that_no_longer_talk_fail_their_released_lock():
    check = lock_check(Net, PARTS_LOCK["talking_heads"])
    assert check.status == "failed" and "attn.mix_logits_bias" in check.message, check.message


def test_an_accepted_part_passes_its_released_lock_until_it_changes(monkeypatch):
    locked, accept = PARTS_LOCK["hybrid"], released_parts.ACCEPT
    assert lock_check(released_parts.hybrid, locked, accept=accept).status == "passed"
    monkeypatch.setattr(torch.nn, "Softsign", torch.nn.Tanhshrink)
    check = lock_check(released_parts.hybrid, locked, accept=accept)
    assert check.status == "failed" and "The accepted part `cut` computes something else" in check.message


@pytest.mark.parametrize("name", STATES)
def test_the_reference_of_a_family_keeps_its_names_and_shapes_in_order(name):
    build = model_class(name)
    shape = load(build, Settings()).own().input_shape
    reference = vitspec.to_reference(build().eval(), input_shape=shape, in_process=True)
    shapes = [(key, " ".join(map(str, tensor.shape))) for key, tensor in reference.state_dict().items()]
    assert shapes == list(STATES[name].items())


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
        def widened(spec):
            if not (isinstance(spec, BranchSpec) and spec.name == "mlp"):
                return spec
            own = {field.name: getattr(spec.body, field.name) for field in fields(spec.body)}
            return replace(spec, body=Later(**own, **added))

        return replace(parts, parts=tuple(replace(part, spec=widened(part.spec)) for part in parts))

    parts = SuiteRun(released.rotary, Settings(examples=1)).cases.builds.model.whole
    assert facts_of(with_mlp()) == facts_of(parts)
    assert facts_of(with_mlp(experts=4)) == {**facts_of(parts), "blocks.0.mlp.experts": 4}
    assert default_facts(with_mlp(experts=4))["blocks.0.mlp.experts"] == 1


def keys_in(item, path=""):
    if isinstance(item, dict):
        return {path, *(key for name, inner in item.items() for key in keys_in(inner, f"{path}/{name}"))}
    return {path}.union(*(keys_in(inner, path) for inner in item)) if isinstance(item, list) else {path}


def stage_shapes(result):
    return [(stage["name"], stage["shape"]) for stage in result["stages"]]


def test_a_report_holds_all_that_a_released_one_did():
    stored = json.loads((STORED / "7956195.json").read_text())
    results = [SuiteRun(result["impl"], Settings()).run() for result in stored["results"]]
    fresh = json.loads(json_report(results))
    assert is_report(STORED / "7956195.json")
    assert fresh["format"] == stored["format"] and keys_in(stored) <= keys_in(fresh)
    for before, now in zip(stored["results"], fresh["results"], strict=True):
        for key in ("verdict", "cause", "headline", "architecture", "variants", "diverges"):
            assert now[key] == before[key]
        assert stage_shapes(now) == stage_shapes(before)
        statuses = {check["id"]: check["status"] for check in now["checks"]}
        assert all(statuses[check["id"]] == check["status"] for check in before["checks"])


@pytest.mark.parametrize("name", ["ViT", *MODELS])
def test_a_released_state_dict_loads_and_gives_the_same_logits(name):
    stored = load_file(STORED / "7956195.safetensors")
    model = vitspec.ViT(**released.REFERENCE) if name == "ViT" else vitspec.to_reference(getattr(released, name)())
    start = f"{name}/state/"
    model.load_state_dict({key.removeprefix(start): tensor for key, tensor in stored.items() if key.startswith(start)})
    torch.testing.assert_close(model.eval()(stored["images"]), stored[f"{name}/logits"])
