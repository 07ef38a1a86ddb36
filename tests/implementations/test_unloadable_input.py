"""Each bad input gets one message, with the cause and the next step."""

import re

import pytest
import torch

from vitspec.config.settings import Settings
from vitspec.errors import VitspecError
from vitspec.implementations.loading import load

HEADER = "import sys, torch\nfrom torch import nn\nfrom tests.implementations.strangers import Named\n"
NAMED = "tests.implementations.strangers:Named"
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU would accept .cuda()")


def message(impl, **settings):
    with pytest.raises(VitspecError) as caught:
        load(impl, Settings(**settings))
    return str(caught.value)


def model(constructor="pass", forward="pass", parameters=""):
    return f"""
class Net(Named):
    def __init__(self, {parameters}img_size=32, patch_size=4):
        super().__init__(img_size, patch_size)
        {constructor}
    def forward(self, x):
        {forward}
        return super().forward(x)
"""


@pytest.mark.parametrize(
    ("impl", "expected"),
    [
        ("vitspek", "no module named 'vitspek'. Did you mean vitspec"),
        ("tests.models.varaints", "tests.models has no attribute 'varaints'. Did you mean variants"),
        ("tests.models.variants:Varient", "no attribute 'Varient'. Did you mean Variant"),
        ("tests.models.variants.Varient", "no attribute 'Varient'. Did you mean Variant"),
        ("tests/models/varaints.py", "no Python file tests/models/varaints.py. Did you mean variants.py"),
        ("", "names no module or file"),
        ("json", "defines no torch.nn.Module class, .* Name the module that does"),
        ("tests.models.variants:CHOICES", "is a dict. Name a model class"),
        ("torch.nn:Identity", "has no parameters, so it is not a ViT and was not run"),
    ],
)
def test_bad_names(impl, expected):
    assert re.search(expected, message(impl))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import not_installed_anywhere", r"needs the module not_installed_anywhere at \S*bad.py:4 .* Install it"),
        ("def broken(:", r"syntax error at \S*bad.py:4"),
        ("sys.exit(3)", r"called sys.exit\(3\) at \S*bad.py:4 .*__main__"),
        (
            "import argparse\np = argparse.ArgumentParser()\np.add_argument('data')\np.parse_args()",
            r"called sys.exit\(2\) at \S*bad.py:7 .*argument parsing",
        ),
        ("open('no-such-data.csv')", r"raised FileNotFoundError.* at \S*bad.py:4 .*__main__"),
        (
            model(parameters="flavour, "),
            r"(?s)requires flavour.*--vit-arg flavour=VALUE.*def build.*Net\(flavour=\.\.\.",
        ),
        (model("args.img_size, args.mystery + 1", parameters="args, "), "--vit-arg args.mystery=VALUE"),
        (model("raise OSError('no weights')"), r"accepted no size.*OSError: no weights at \S*bad.py:8"),
        (model() + model().replace("Net", "Other"), r"several models: Net, Other\..* --impl \S*bad.py:Net"),
        (model().replace("self, x", "self, x, mask"), r"forward at \S*bad.py:9 .* needs mask besides the images"),
        (
            "class Net(nn.Sequential):\n    def __init__(self): super().__init__(nn.Embedding(9, 9))",
            "ran on none of the inputs.*--vit-input C,H,W",
        ),
        pytest.param(model("self.cuda()"), r"Building .* CUDA at \S*bad.py:8 .*Remove", marks=without_gpu),
        pytest.param(
            model(forward="x = x.cuda()"), r"forward pass .* CUDA at \S*bad.py:10 .*Remove", marks=without_gpu
        ),
        (model("self.table = nn.Parameter(torch.zeros(10**6, 10**6))"), "memory limit of 8 GB.*--vit-memory-limit GB"),
    ],
)
def test_bad_files(tmp_path, source, expected):
    (file := tmp_path / "bad.py").write_text(HEADER + source)
    assert re.search(expected, message(str(file)))


@pytest.mark.parametrize(
    ("source", "doing"),
    [
        ("while True: pass", "Importing"),
        (model("while True: pass"), "Building"),
        (model(forward="while True: pass"), "The forward pass"),
    ],
)
def test_code_that_never_ends(tmp_path, source, doing):
    load(NAMED, Settings())  # so that first imports do not count against the short limit
    (file := tmp_path / "slow.py").write_text(HEADER + source)
    expected = rf"{doing} .* time limit of 1 s, and was stopped at \S*slow.py:\d+ .*--vit-time-limit SECONDS"
    assert re.match(expected, message(str(file), time_limit=1))


def test_a_script_that_parses_optional_arguments_sees_none_of_ours(tmp_path):
    (file := tmp_path / "script.py").write_text(
        f"{HEADER}import argparse\nargparse.ArgumentParser().parse_args(){model()}"
    )
    assert load(str(file), Settings()).resizable


def test_a_model_is_stopped_as_soon_as_it_outgrows_the_limit():
    layers = []

    def endless():
        while True:
            layers.append(torch.nn.Linear(100, 100))

    assert "too big for the memory limit of 0.01 GB" in message(endless, memory_limit=0.01)
    assert len(layers) < 45  # at 24 bytes for each of their 10,100 parameters
    assert "too big" in message(torch.nn.Linear(1000, 1000), memory_limit=0.01)


def test_a_factory_must_return_a_model():
    assert "returned tuple, not a torch.nn.Module" in message(lambda: (torch.nn.Linear(1, 1), "transform"))


def test_bad_fixed_arguments(tmp_path):
    assert message(NAMED, arguments={"dept": 2}) == "--vit-arg dept: Named has no such argument. Did you mean depth?"
    assert "--vit-arg colour: Inherits has no" in message(
        "tests.implementations.strangers:Inherits", arguments={"colour": 2}
    )
    assert "already built" in message(torch.nn.Linear(1, 1), arguments={"depth": 2})
    assert "sizes do not divide" in message(NAMED, arguments={"embed_dim": 10, "num_heads": 3})
    missing = {"config": str(tmp_path / "missing.json")}
    assert "Cannot read the config file" in message("tests.models.idioms.nested_config", arguments=missing)


def test_a_script_that_trains_is_stopped_and_its_statement_is_shown(tmp_path):
    training = "def train(net):\n    while True: net(torch.rand(1, 3, 32, 32)).sum().backward()\n"
    script = f"import torch\n{HEADER}{model()}{training}"
    (file := tmp_path / "train.py").write_text(f"{script}for epoch in range(3):\n    train(Net())\n")
    told = message(str(file))
    assert "starts training" in told and f"train.py:{script.count(chr(10)) + 1} (`for epoch in range(3):`)" in told
    file.write_text(f'{script}if __name__ == "__main__":\n    train(Net())\n')
    assert load(str(file), Settings()).resizable
