"""Each field of a `Run` has its effect, and a session leaves no mark on the model or on the process."""

import os
import random
import sys
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from vitspec.config.settings import Settings
from vitspec.errors import VitspecError
from vitspec.numerics import noise, same
from vitspec.running.runner import Run, Runner
from vitspec.tracing.watcher import not_finite, writes
from vitspec.tracing.weights import ModelContents

X = noise((3, 4))


class Model(nn.Module):
    """A few layers, and a forward pass that each test gives as a function of the model and its input."""

    def __init__(self, step):
        super().__init__()
        self.step = step
        self.linear = nn.Linear(4, 4)
        self.norm = nn.BatchNorm1d(4)
        self.listed = [nn.Linear(4, 4)]  # not registered
        self.cache = {}

    def forward(self, x):
        return self.step(self, x)


def runner_of(model, seed=0, **settings):
    return Runner(ModelContents(model), Settings(**settings), seed)


def output_of(step, run, seed=0):
    with runner_of(Model(step), seed).session(run) as session:
        return session.call()["output"]


def test_by_default_a_model_runs_on_its_own_weights_in_its_own_dtype():
    model = Model(lambda model, x: model.linear(x)).half()
    with runner_of(model).session(Run(X)) as session:
        output = session.call()["output"]
    assert output.dtype is torch.float16 and torch.equal(output, model(X.half()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_weights_are_swapped_into_registered_and_unregistered_layers(dtype):
    runner = runner_of(Model(lambda model, x: model.listed[0](model.linear(x))))
    weights = runner.contents.draw(seed=0)
    expected = X
    for layer in ("linear", "listed[0]"):
        expected = F.linear(expected, weights[f"{layer}.weight"], weights[f"{layer}.bias"])
    with runner.session(Run(X, weights=weights, dtype=dtype)) as session:
        output = session.call()["output"]
    assert output.dtype is dtype and same(output.double(), expected, 1e-6)


def test_casts_are_left_out_in_float64_alone():
    def step(model, x):
        return x.half() / 3

    assert torch.equal(output_of(step, Run(X, dtype=torch.float64)), X / 3)
    assert output_of(step, Run(X, dtype=torch.float32)).dtype is torch.float16


def test_autocast_applies_to_the_call():
    assert output_of(lambda model, x: model.linear(x), Run(X, autocast=torch.bfloat16)).dtype is torch.bfloat16


def test_swapped_in_weights_and_the_images_go_to_the_device():
    runner = runner_of(Model(lambda model, x: (x, model.linear.weight)))
    with runner.session(Run(X, weights=runner.contents.own(), dtype=torch.float32, device="meta")) as session:
        assert [tensor.is_meta for tensor in session.call().values()] == [True, True]


@pytest.mark.parametrize(
    ("run", "modes"),
    [
        (Run(X), [False, False, False]),
        (Run(X, train=True), [True, True, True]),
        (Run(X, train=True, eval_modules=["norm"]), [True, False, True]),
    ],
)
def test_every_module_is_in_the_mode_of_the_run(run, modes):
    def step(model, x):
        return torch.tensor([model.training, model.norm.training, model.listed[0].training])

    assert output_of(step, run).tolist() == modes


@pytest.mark.parametrize("grad", [True, False])
def test_the_grad_mode_is_the_runs_and_not_the_callers(grad):
    runner = runner_of(Model(lambda model, x: model.linear(x)))
    run = Run(X, weights=runner.contents.own(), dtype=torch.float64, grad=grad)
    with torch.set_grad_enabled(not grad), runner.session(run) as session:
        session.backward([session.call()["output"].sum()])
        assert set(session.gradients()) == ({"linear.weight", "linear.bias"} if grad else set())
        assert session.trace().nodes[-1].has_graph is grad


@pytest.mark.parametrize("mean_dropout", [True, False])
def test_dropout_is_its_mean_if_the_run_says_so(mean_dropout):
    run = Run(X, dtype=torch.float64, mean_dropout=mean_dropout)
    with runner_of(Model(lambda model, x: F.dropout(x))).session(run) as session:
        assert same(session.call()["output"], X) is mean_dropout
        assert same(session.trace().outputs["output"].tensor, X) is mean_dropout


def test_every_image_gets_the_draws_of_the_run():
    def step(model, x):
        return torch.cat([torch.rand(len(x), 2), torch.randn(len(x), 2)], dim=1)

    output = output_of(step, Run(X, draws=[("rand", torch.tensor([[0.25, 0.5]]))]))
    assert output[:, :2].tolist() == [[0.25, 0.5]] * 3 and len(output[:, 2:].unique()) == 6


def test_all_generators_follow_the_seed_of_the_run_or_else_the_runners():
    def step(model, x):
        return torch.tensor([torch.rand(()), np.random.rand(), random.random()])

    first = output_of(step, Run(X, seed=0), seed=1)
    assert torch.equal(first, output_of(step, Run(X), seed=0))
    assert (first != output_of(step, Run(X), seed=1)).all()


@pytest.mark.parametrize("is_first_look", [True, False])
def test_only_a_first_look_keeps_layers_that_are_made_on_first_use(is_first_look):
    def step(model, x):
        model.late = nn.Linear(4, 2)
        return model.late(x)

    model = Model(step)
    with runner_of(model).session(Run(X, is_first_look=is_first_look)) as session:
        session.call()
    assert hasattr(model, "late") is is_first_look


def test_a_first_look_keeps_a_lazy_layer_and_does_not_call_train():
    class Merging(nn.Sequential):
        def train(self, mode=True):
            raise AssertionError("This would merge an adapter for good.")

    model = Merging(nn.LazyLinear(2))
    with runner_of(model).session(Run(X, is_first_look=True)) as session:
        assert not model.training
        session.call()
    assert model[0].in_features == 4 and model(X.float()).shape == (3, 2) and model.training


def test_calls_share_state_within_a_session_and_not_between_sessions():
    def step(model, x):
        model.cache["calls"] = model.cache.get("calls", 0) + 1
        return torch.tensor([model.cache["calls"], model.training, len(x)])

    runner, run = runner_of(Model(step)), Run(X)
    for _ in range(2):
        with runner.session(run) as session:
            assert session.call()["output"].tolist() == [1, False, 3]
            session.go_on_with(replace(run, images=X[:2], train=True))
            assert session.call()["output"].tolist() == [2, True, 2]


def state_of(model):
    tensors = {**model.state_dict(keep_vars=True), "listed": model.listed[0].weight}
    state = {}
    for name, tensor in tensors.items():
        state[name] = id(tensor), tensor.dtype, tensor.tolist(), tensor.requires_grad, tensor.grad is None
    modes = [module.training for module in model.modules()]
    return state, modes, sorted(vars(model)), dict(model.cache), len(model._forward_hooks)


def state_of_process():
    generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
    return generators, torch.get_default_dtype(), torch.is_grad_enabled(), os.getcwd(), sys.stdout


@pytest.mark.parametrize("crashes", [False, True])
@pytest.mark.parametrize("swaps", [False, True])
def test_a_session_leaves_the_model_and_the_process_as_it_found_them(swaps, crashes, tmp_path, capsys):
    def step(model, x):
        model.norm(model.linear(x.mul_(2))).sum().backward()
        model.cache["table"] = model.table = x
        model.register_forward_hook(lambda *_: None)
        model.listed[0].weight.requires_grad_(False)
        print(random.random(), np.random.rand(), torch.rand(()))
        torch.set_default_dtype(torch.float64)
        os.chdir(tmp_path)
        if crashes:
            raise ZeroDivisionError
        return x

    model, images = Model(step), X.float()
    model.norm.eval()
    runner = runner_of(model)
    run = Run(images, train=True)
    if swaps:
        run = replace(run, weights=runner.contents.draw(seed=0), dtype=torch.float64)
    before = state_of(model), state_of_process()
    with suppress(ZeroDivisionError), runner.session(run) as session:
        session.call()
        assert not crashes and state_of(model) != before[0]
    assert (state_of(model), state_of_process()) == before
    assert torch.equal(images, X.float()) and capsys.readouterr().out == ""


def test_what_is_noticed_in_a_call_comes_with_its_line():
    def step(model, x):
        x = x.masked_fill(x < 0, -torch.inf)
        return x.sqrt()

    with runner_of(Model(step)).session(Run(X)) as session:
        _, seen = session.watch(not_finite)
    assert [location.source for _, location in seen] == ["return x.sqrt()"]


def test_the_limits_are_those_of_the_settings():
    def spin(model, x):
        while True:
            pass

    with (
        pytest.raises(VitspecError, match="The second call .*0.05"),
        runner_of(Model(spin), time_limit=0.05).session(Run(X), doing="the second call") as session,
    ):
        session.call()
    with (
        pytest.raises(VitspecError, match="memory limit"),
        runner_of(Model(lambda model, x: x.repeat(100, 100)), memory_limit=1e-4).session(Run(X)) as session,
    ):
        session.trace()


def test_a_write_to_a_watched_tensor_comes_with_its_line():
    def step(model, x):
        model.norm.running_mean[1:].add_(1)
        return x

    model = Model(step)
    with runner_of(model).session(Run(X)) as session, writes(model.buffers(), model.parameters()) as found:
        session.call()
    to_buffers, to_parameters = found
    assert [location.source for location in to_buffers] == ["model.norm.running_mean[1:].add_(1)"]
    assert to_parameters == []
