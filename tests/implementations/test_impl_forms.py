"""Each way to name a model."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

import vitspec
from tests.implementations import strangers
from tests.models import catalogue
from tests.models.families import stem
from vitspec.config.settings import Settings
from vitspec.implementations.loading import load

FEW = Settings(examples=2)
SUBCLASS = "from tests.implementations.strangers import Named\n{imports}\nclass Net(Named):\n    mark = {mark}\n"


def first(target, settings=FEW):
    implementation = load(target, settings)
    return implementation.build(implementation.cases()[0])


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return str(file)


@pytest.mark.parametrize("impl", ["vitspec", "vitspec:ViT", "vitspec.ViT", "vitspec.reference.model.ViT"])
def test_the_reference_by_name(impl):
    assert type(first(impl).model) is vitspec.ViT


def test_a_file_with_a_class_a_factory_and_an_instance(tmp_path):
    text = SUBCLASS.format(imports="", mark=1) + "def make(): return Net()\nmodel = Net()\n"
    file = write(tmp_path / "mes modèles" / "my vit.v2.py", text)
    assert first(file).declared and first(f"{file}:Net").declared
    assert (first(f"{file}:make").call, first(f"{file}:make").borrowed) == ("make()", False)
    assert first(f"{file}:model").borrowed


@pytest.mark.parametrize("imports", ["from neighbour import MARK", "from .neighbour import MARK"])
def test_files_of_one_name_each_get_their_own_neighbour(tmp_path, imports):
    for mark in (1, 2, 1):
        folder = tmp_path / str(mark) / "same"
        write(folder / "neighbour.py", f"MARK = {mark}")
        assert first(write(folder / "vit.py", SUBCLASS.format(imports=imports, mark="MARK"))).model.mark == mark


def test_a_package_under_src_need_not_be_installed(tmp_path, monkeypatch):
    write(tmp_path / "src/uninstalled/__init__.py", "MARK = 3")
    write(tmp_path / "src/uninstalled/nets/__init__.py", "")
    write(tmp_path / "src/uninstalled/nets/vit.py", SUBCLASS.format(imports="from .. import MARK", mark="MARK"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert first("uninstalled.nets.vit").model.mark == first("src/uninstalled/nets/vit.py").model.mark == 3


def test_spare_classes_do_not_compete_with_the_model(tmp_path):
    spares = """
class Loss(nn.Module):
    def forward(self, logits, labels): ...
class Patches(nn.Module):
    def __init__(self, patch_size=4, dim=8):
        super().__init__()
        self.project = nn.Conv2d(3, dim, patch_size, patch_size)
    def forward(self, x): return self.project(x)
class Baseline(nn.Sequential):
    def __init__(self): super().__init__(nn.Flatten(), nn.Linear(784, 10))
"""
    file = write(tmp_path / "notebook.py", SUBCLASS.format(imports="from torch import nn", mark=4) + spares)
    assert first(file).model.mark == 4


def test_a_config_in_the_module_supplies_what_cannot_be_guessed(tmp_path):
    text = """
from tests.implementations.strangers import Named
CONFIG = {"image_size": 32, "patch_size": 4, "dim": 64, "heads": 4, "flavour": "plain"}
class Net(Named):
    def __init__(self, config):
        super().__init__(config["image_size"], config["patch_size"], config["dim"], 2, config["heads"])
        self.mark = config["flavour"]
"""
    built = first(write(tmp_path / "configured.py", text))
    assert built.model.mark == "plain" and built.call.startswith("Net(config=dict(CONFIG, image_size=4,")


@pytest.mark.parametrize("name", catalogue.SAME_ARCHITECTURE)
def test_the_input_of_a_model_of_one_size_is_found(name):
    implementation = load(catalogue.SAME_ARCHITECTURE[name], Settings())
    assert not implementation.resizable and implementation.enough
    assert len({(case.seed, case.batch) for case in implementation.cases()}) == 3
    assert implementation.build(implementation.cases()[0]).input_shape == (3, 16, 16)


@pytest.mark.parametrize(("channels", "image", "patch"), [(1, (28, 28), 7), (3, (30, 30), 5), (4, (12, 20), 4)])
def test_the_input_of_an_instance_follows_from_its_parameters(channels, image, patch):
    shape = first(strangers.Core(image, patch, channels, 24, 2, 3, 40, 5)).input_shape
    assert shape == (channels, *image)


def test_a_given_input_shape_overrides_the_search():
    model = strangers.Core((20, 12), 4, 3, 24, 2, 3, 40, 5)
    assert first(model, Settings(input_shape=(3, 20, 12))).input_shape == (3, 20, 12)


def test_an_instance_is_left_as_it_was():
    model = stem.Net(16).to(torch.bfloat16)
    model.blocks.eval()
    model.head.bias.grad = torch.ones_like(model.head.bias)
    model.register_forward_hook(lambda module, *_: setattr(module, "seen", True))
    model.register_buffer("calls", torch.zeros(()))
    model.register_forward_pre_hook(lambda module, _: module.calls.add_(1) and None)
    before, modes = copy.deepcopy(model.state_dict()), [module.training for module in model.modules()]
    built = first(model)
    assert built.model is model and built.borrowed and built.input_shape == (3, 16, 16)
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert [module.training for module in model.modules()] == modes
    assert len(model._forward_hooks) == 1 and not hasattr(model, "seen") and model.head.bias.grad.all()


@pytest.mark.parametrize("wrap", [torch.compile, nn.DataParallel, nn.Sequential])
def test_a_wrapped_instance(wrap):
    assert first(wrap(strangers.Named())).input_shape == (3, 32, 32)


def test_a_large_model_of_one_size_is_built_once():
    made = []

    def large():
        made.append(nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.Flatten(), nn.Linear(64, 100_000)))
        return made[-1]

    implementation = load(large, Settings())
    assert [(case.batch, implementation.build(case).model) for case in implementation.cases()] == [
        (2, model) for model in made
    ]


def test_expanding_needs_no_torch_and_loading_no_dynamo():
    code = """
import sys
from vitspec.implementations.finding.names import expand
assert expand("mypkg.vit") == ["mypkg.vit"] and "torch" not in sys.modules
from vitspec.config.settings import Settings
from vitspec.implementations.loading import load
load("tests.models.idioms.dict_config", Settings()).cases()
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=strangers.__file__.rpartition("tests")[0])
