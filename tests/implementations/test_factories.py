"""Reading a project's source for the ways in which it builds a class."""

import textwrap
from pathlib import Path

import pytest

from vitspec.config.settings import Settings
from vitspec.implementations.loading import load
from vitspec.implementations.shipping.configurations import configurations

NET = (Path(__file__).parents[1] / "models" / "editable.py").read_text()
NET = NET.replace("num_classes=10)", "num_classes=10, rotary=False, pool='token', norm=nn.LayerNorm, window_size=0)")
CONFIGURED = """
from dataclasses import dataclass, field, replace
from net import Net, nn

@dataclass
class Config:
    image_size: int = 16
    patch_size: int = 4
    dim: int = 32
    rotary: bool = False
    tags: list = field(default_factory=list)

class Tower(nn.Module):
    def __init__(self, config: Config):
        super().__init__()
        self.net = Net(config.image_size, config.patch_size, config.dim)

    def forward(self, images):
        return self.net(images)
"""


@pytest.fixture
def found(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(target="net.py:Net", arguments=None, **files):
        for name, source in {"net": NET, **files}.items():
            path = tmp_path / f"{name.replace('_in_', '/')}.py"
            path.parent.mkdir(exist_ok=True)
            path.write_text(textwrap.dedent(source))
        plan = load(target, Settings(arguments or {})).plan
        return {"+".join(factory.name for factory in one.factories): one for one in configurations(plan)}

    return read


def words(configurations):
    return {name: configuration.words for name, configuration in configurations.items()}


IMPORTS = "from functools import partial\nimport torch\nfrom net import Net\n"
SPELLINGS = {
    "a function": ("def small():\n    return Net(dim=48, rotary=True)", "small"),
    "by place": ("def small():\n    return Net(16, 4, 32, 2, 4, 10, True)", "small"),
    "a helper": ("def _make(**more):\n    return Net(**more)\ndef small():\n    return _make(rotary=True)", "small"),
    "a default": ("def small(turn=True):\n    return Net(rotary=turn)", "small"),
    "a dict": ("def small(**more):\n    given = dict(dim=8)\n    given.update(more, rotary=True)\n    return Net(**given)", "small"),
    "a constant": ("ON = {'rotary': 1 < 2}\ndef small():\n    return Net(**{'dim': 8, **ON})", "small"),
    "a partial": ("small = partial(Net, rotary=True)", "small"),
    "a table of lambdas": ("ZOO = {'small': lambda: Net(rotary=True)}", "ZOO['small']"),
    "a table of presets": ("ZOO = {'a': {}, 'b': {'rotary': True}}\ndef build(name):\n    return Net(**ZOO[name])", "build('b')"),
    "a branch": ("def build(name):\n    if name == 'b':\n        return Net(rotary=True)\n    return Net()", "build"),
    "a subclass": ("class Small(Net):\n    def __init__(self):\n        super().__init__(rotary=True)", "Small"),
    "a holder": ("class Detector:\n    def __init__(self, classes):\n        self.body = Net(rotary=True)", "Detector"),
    "a class method": ("class Zoo:\n    @classmethod\n    def small(cls):\n        return Net(rotary=True)", "Zoo.small"),
    "a script": ("if __name__ == '__main__':\n    model = Net(rotary=True)", "zoo.py:4"),
    "a late import": ("def small():\n    import net as home\n    return home.__dict__['Net'](rotary=True)", "small"),
    "a download": ("def small():\n    state = torch.hub.load_state_dict_from_url('https://example.invalid/w.pt')\n    return Net(rotary=True)", "small"),
}  # fmt: skip


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_factory_is_read_however_it_is_written(spelling, found):
    source, name = SPELLINGS[spelling]
    assert words(found(zoo=IMPORTS + source)) == {name: "rotary=True"}


def test_no_code_of_a_factory_is_run(found, tmp_path):
    source = "open('imported', 'x')\ndef small():\n    open('called', 'x')\n    return Net(rotary=True)"
    assert found(zoo=IMPORTS + source)
    assert not {"imported", "called"} & {path.name for path in tmp_path.iterdir()}


def test_factories_that_differ_only_in_sizes_are_one(found):
    zoo = """
        def plain(): return Net(dim=64, depth=6, pool="token")
        def small(): return Net(dim=48, window_size=7)
        def base(): return Net(dim=96, heads=6, image_size=64, window_size=14)
        def pooled(): return Net(window_size=7, pool="mean")
    """
    assert words(found(zoo=IMPORTS + textwrap.dedent(zoo))) == {
        "small+base": "window_size=7",
        "pooled": "window_size=7, pool='mean'",
    }


def test_factories_are_followed_through_packages(found):
    files = {
        "models_in___init__": "from .build import *",
        "models_in_build": "import net\ndef make(**more):\n    return net.Net(**more)",
        "hubconf": "from functools import partial\nfrom torch import nn\nfrom models import make\n"
        "def small():\n    return make(norm=partial(nn.LayerNorm, eps=1e-6))",
    }
    (configuration,) = found(**files).values()
    assert configuration.options["norm",](4).eps == 1e-6 and str(configuration.factories[0].location) == "hubconf.py:4"


def test_what_is_not_the_class_as_it_ships_is_left_out(found):
    files = {
        "other": "class Net:\n    def __init__(self, rotary): ...\ndef small():\n    return Net(rotary=True)",
        "tests_in_test_net": IMPORTS + "def test():\n    Net(rotary=True)",
        "tuned": IMPORTS
        + "class Tuned(Net):\n    def forward(self, x): ...\ndef small():\n    return Tuned(rotary=True)",
        "broken": "Net(rotary=True",
    }
    assert not found(**files)


def test_an_argument_that_the_user_fixes_makes_no_configuration(found):
    assert not found(arguments={"rotary": False}, zoo=IMPORTS + SPELLINGS["a function"][0])


def test_a_flag_that_cannot_be_read_makes_a_guess(found):
    zoo = "def a(args):\n    return Net(pool='mean', rotary=args.rotary)\ndef b(args):\n    return Net(pool='max', dim=args.dim)"
    assert {name: one.is_guess for name, one in found(zoo=IMPORTS + zoo).items()} == {"a": True, "b": False}


@pytest.mark.parametrize(
    "preset",
    [
        "def small():\n    return Tower(Config(dim=64, rotary=True))",
        "def small():\n    config = Config()\n    config.rotary = True\n    return Tower(config)",
        "small = replace(Config(dim=64), rotary=True)",
        "@dataclass\nclass small(Config):\n    rotary: bool = True",
    ],
)
def test_a_preset_of_a_config_is_read(preset, found):
    assert words(found("tower.py:Tower", tower=f"{CONFIGURED}\n{preset}")) == {"small": "config.rotary=True"}


def test_code_that_would_never_end_is_given_up(found):
    zoo = """
        def again(): return again() + again()
        def huge(): return Net(dim=9**9**9**9, pool="x" * 10**12)
        def loops():
            for a in range(999):
                for b in range(999):
                    for c in range(999):
                        total = a + b + c
        def small(): return Net(rotary=True)
    """
    assert words(found(zoo=IMPORTS + textwrap.dedent(zoo))) == {"small": "rotary=True"}
