"""A built model of the caller's is left as it was, and so is the caller's process."""

import functools
import io
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import vitspec
from tests.models.editable import Net

pytestmark = pytest.mark.filterwarnings("error")

TABLES = {}
LAST = None
OUTSIDE = None


def snapshot(model):
    tensors = model.state_dict(keep_vars=True)
    return {
        key: (id(one), one.data_ptr(), one.dtype, one.requires_grad, one.is_inference(), one.tolist(), one.grad is None)
        for key, one in tensors.items()
    }


def conforms_untouched(model):
    before = snapshot(model)
    vitspec.assert_conforms(model, examples=1)
    assert snapshot(model) == before


@functools.lru_cache
def memoised(count):
    return torch.arange(count * 32.0).sin().view(count, 32)


class Caches(Net):
    """Every place where people keep a table."""

    shared = {}
    latest = None

    def __init__(self):
        super().__init__()
        self.memo, self.seen, self.calls = {}, [], 0
        self.temperature = nn.Parameter(torch.tensor(10.0))

    def forward(self, images, kept={}):  # noqa: B006
        global LAST
        table = self.table.detach() * 1
        LAST = Caches.latest = self.last_table = table
        for store in (self.memo, self.shared, TABLES, kept):
            store[table.dtype] = table
        self.seen.append(memoised(len(images)))
        self.calls += 1
        self.temperature.data.clamp_(max=9)
        return super().forward(images)


@pytest.mark.parametrize("use", [vitspec.describe, vitspec.to_reference, lambda m: vitspec.assert_equivalent(m, m)])
def test_no_cache_keeps_anything_of_vitspecs(use):
    model = Caches()
    before, own = snapshot(model), TABLES.setdefault("own", torch.ones(1))
    use(model)
    assert snapshot(model) == before
    assert (model.memo, model.seen, model.calls, hasattr(model, "last_table")) == ({}, [], 0, False)
    assert (Caches.shared, Caches.latest, LAST, Caches.forward.__defaults__) == ({}, None, None, ({},))
    assert list(TABLES) == ["own"] and TABLES["own"] is own and memoised.cache_info().currsize == 0


def test_a_model_that_was_built_under_inference_mode():
    with torch.inference_mode():
        model = Net()
    conforms_untouched(model)


def test_a_factory_that_builds_under_inference_mode(repo):
    (repo / "vit.py").write_text(
        "import torch\nfrom tests.models.editable import Net\nwith torch.inference_mode():\n    model = Net()\n"
    )
    vitspec.assert_conforms("vit.py:model", examples=1)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")])
def test_the_callers_mode_changes_no_verdict_and_is_kept(mode):
    model = Net()
    with mode():
        before = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")
        vitspec.assert_conforms(model, examples=1)
        assert (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")) == before


def test_threads_may_describe_one_model_at_once():
    model, streams = Net(), (sys.stdout, sys.stderr, sys.stdin)
    before, alone = snapshot(model), repr(vitspec.describe(model))
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(lambda _: repr(vitspec.describe(model)), range(3))) == [alone] * 3
    assert (sys.stdout, sys.stderr, sys.stdin) == streams and torch.get_default_dtype() == torch.float32
    assert snapshot(model) == before


@pytest.mark.parametrize(
    "rewrap",
    [
        lambda: io.TextIOWrapper(sys.stdout.buffer),
        lambda: io.TextIOWrapper(sys.stdout.detach()),
        lambda: open(sys.stdout.fileno(), "w"),  # noqa: SIM115
        lambda: sys.stdout.close() or sys.stdout,
    ],
)
def test_a_model_may_do_as_it_likes_with_stdout(rewrap):
    class Talks(Net):
        def forward(self, images):
            if not hasattr(sys.stdout, "rewrapped"):
                print("running", flush=True)
                sys.stdout = rewrap()
                sys.stdout.rewrapped = True
            return super().forward(images)

    before = sys.stdout
    vitspec.assert_conforms(Talks(), examples=1)
    assert sys.stdout is before


def test_hooks_and_lambdas_follow_the_copy():
    model, activations = Net(), []
    model.cut.register_forward_hook(lambda module, inputs, output: activations.append(output))
    head = model.head
    model.head = nn.Identity()
    model.classifier = head
    model.head.forward = lambda x: model.classifier(x)
    conforms_untouched(model)
    assert activations == []


def test_a_hook_on_a_gradient_is_part_of_the_model():
    model, seen = Net(), []
    model.head.weight.register_hook(lambda gradient: seen.append(gradient) or -gradient)
    with pytest.raises(AssertionError, match="FAIL equivalence.gradients"):
        vitspec.assert_conforms(model, examples=1)
    assert seen == []


class ByKey(dict):
    __getattr__ = dict.__getitem__


class ByTable:
    def __init__(self, **table):
        self.table = table

    def __getattr__(self, name):
        return self.table[name]


@pytest.mark.parametrize("config", [ByKey, ByTable])
def test_a_config_may_answer_for_any_attribute(config):
    model = Net()
    model.config = config(depth=2)
    with warnings.catch_warnings(record=True) as shown:
        conforms_untouched(model)
    assert shown == []


def test_what_has_no_copy_is_shared(tmp_path):
    model = Net()
    with (tmp_path / "log").open("w") as log:
        model.lock, model.log, model.steps = threading.Lock(), log, (step for step in range(3))
        parametrize.register_parametrization(model.head, "bias", nn.Identity())
        model.last_loss = model(torch.ones(1, 3, 16, 16)).sum()  # a tensor with a history
        conforms_untouched(model)
        assert not log.closed


def test_a_lazy_layer_stays_lazy():
    model = Net()
    model.head = nn.LazyLinear(10)
    vitspec.assert_conforms(model, examples=1)
    assert isinstance(model.head, nn.LazyLinear)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("whole", [True, False])
def test_a_compiled_model_runs_as_written(whole):
    def backend(graph, inputs):
        compiled.append(graph)
        return graph

    compiled, model = [], Net()
    torch.compiler.reset()
    if whole:
        model = torch.compile(model, backend=backend)
    else:
        model.forward = torch.compile(model.forward, backend=backend)
    conforms_untouched(model)
    assert compiled == []
    model(torch.ones(1, 3, 16, 16))
    assert compiled  # it can still be compiled


def through_a_global(pooled):
    return OUTSIDE.classifier(pooled)


def test_a_model_that_cannot_be_copied_is_judged_and_that_is_said(monkeypatch):
    model = Net()
    monkeypatch.setitem(globals(), "OUTSIDE", model)
    model.classifier, model.head = model.head, nn.Identity()
    model.head.forward = through_a_global
    with warnings.catch_warnings(record=True) as shown:
        conforms_untouched(model)
        description = repr(vitspec.describe(model))
    assert "Net cannot be copied (its code reaches its tensors through a global variable)" in str(shown[0].message)
    assert "Note: Net cannot be copied" in description


def test_a_model_past_the_limit_is_refused_before_it_is_copied():
    class Watched(Net):
        def __getstate__(self):
            pytest.fail("It was copied.")

    with pytest.raises(vitspec.VitspecError, match="too big for the memory limit"):
        vitspec.describe(Watched(), memory_limit=1e-4)
