"""What a notebook's models depend on is run. Where that fails, no model is judged on what is left."""

import json
import re
import sys
from pathlib import Path

import nbformat
import pytest
import torch
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

import vitspec
from vitspec.errors import VitspecError
from vitspec.reporting.github import annotations

EDITABLE = (Path(__file__).parents[1] / "models" / "editable.py").read_text()
IMPORTS, _, CLASSES = EDITABLE.partition("\n\n\n")
OF_GLOBALS = re.sub(r"self, image_size=.*\):", "self):", CLASSES)
SIZES = "image_size, patch_size = 16, 4\ndim = int(math.sqrt(1024))\ndepth = (5\n    % 3)\nheads = 4\n"
TRAINING = """%%time
model = Net()
optimiser = torch.optim.SGD(model.parameters(), 0.1)
for epoch in range(10**9):
    open("trained", "w").close()
torch.save(model.state_dict(), "trained")
"""
DOWNLOAD = """import not_installed_anywhere, urllib.request
!wget "https://example.invalid/a file \\
    -O data.zip
files = !ls
urllib.request.url2pathname(open("downloaded", "w").name)
data = not_installed_anywhere.load()
"""


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(*sources):
        cells = [
            new_markdown_cell("# A ViT"),
            *map(new_code_cell, ("%pip install einops", IMPORTS, DOWNLOAD, *sources)),
        ]
        nbformat.write(new_notebook(cells=cells), "my vit.ipynb")
        return "my vit.ipynb"

    yield write
    assert not {"trained", "downloaded"} & {path.name for path in tmp_path.iterdir()}


@pytest.mark.parametrize("scale", ["self.size**-0.5", "1"])
def test_it_gets_the_verdict_of_its_classes_as_a_file(scale, examine, notebook, tmp_path):
    sizes, classes = f"{SIZES}num_classes = 10", OF_GLOBALS.replace("self.size**-0.5", scale)
    (tmp_path / "net.py").write_text(f"{IMPORTS}\n{sizes}\n{classes}")
    ours, theirs = (examine(impl, examples=1) for impl in (notebook(sizes, classes, TRAINING), "net.py"))
    assert [check.status for check in ours.checks] == [check.status for check in theirs.checks]
    assert (ours.verdict, ours.summary.architecture) == (
        "fail" if scale == "1" else "pass",
        theirs.summary.architecture,
    )
    if scale == "1":
        location = next(check.location for check in ours.checks if check.id == ours.cause)
        assert (str(location), location.source) == ("my vit.ipynb:cell 6:10", "scores = q @ k.mT")
        assert next(annotations([ours], tmp_path)).startswith("::error file=my vit.ipynb,title=")


def test_a_size_that_comes_from_the_data_is_asked_for(examine, notebook):
    impl = notebook(f"{SIZES}num_classes = len(data.classes)", OF_GLOBALS)
    error = examine(impl).error
    assert "needs `num_classes`. It is set at my vit.ipynb:cell 5:6" in error and "--vit-arg num_classes=VALUE" in error
    result = examine(impl, {"num_classes": 7}, clauses=["shape.output"])
    assert result.checks[0].status == "passed" and "[2, 7]" in result.checks[0].message


@pytest.mark.parametrize("target", ["", ":Net", ":model", ":Mixer"])
def test_the_last_definition_counts(target, judge, notebook):
    mended = CLASSES.partition("\n\n\nclass Layer")[0]
    impl = notebook(CLASSES.replace("self.size**-0.5", "1"), mended, "model = Net(depth=1).to('cpu')\nmodel.fit(data)")
    assert judge(impl + target, "scaling.attention").status == "passed"


def test_a_model_class_that_cannot_be_defined_is_not_replaced_by_its_layers(examine, notebook):
    error = examine(notebook(CLASSES.replace("class Net(nn.Module)", "class Net(not_installed_anywhere.Module)"))).error
    assert "cell 4:1" in error and "No module named 'not_installed_anywhere'" in error


def test_a_notebook_as_windows_saves_it(judge, notebook):
    path = Path(notebook(CLASSES.replace("\n", "\r\n")))
    path.write_text(path.read_text().replace("\n", "\r\n"), encoding="utf-8-sig")
    assert judge(path.name, "scaling.attention").status == "passed"


def test_bad_notebooks(examine, notebook):
    assert "syntax error at my vit.ipynb:cell 5:2" in examine(notebook("class Net:\n    def (")).error
    whole = Path(notebook(CLASSES)).read_text()
    for text in (whole[:300], "", "[]", json.dumps({"nbformat": 4})):
        Path("bad.ipynb").write_text(text)
        assert "bad.ipynb is no whole notebook" in examine("bad.ipynb").error
    assert "There is no notebook my_vit.ipynb. Did you mean my vit.ipynb" in examine("my_vit.ipynb").error


POWERED = CLASSES.replace("self.size**-0.5", "self.size**POWER")
CONFIGURED = 'cfg = {"power": -0.5}\n' + CLASSES.replace("self.size**-0.5", 'self.size ** cfg["power"]')
SOUND = f"POWER = -0.5\n{POWERED}"
BUILT = f"{CLASSES}\nmodel = Net(depth=1)"
ADDS = "def add_to(cls):\n    def add(function): setattr(cls, function.__name__, function)\n    return add\n"
UNSCALED = "def forward(self, x):\n    self.size = VALUE\n    return before(self, x)"
HELPERS = "def tune(settings, value): settings['power'] = value\ndef report(settings, history): print(settings)\n"
# Each spoils the attention's scale with a VALUE: (the cell before it, the statement, the value, the name to check).
SPOILERS = {
    "reassignment": (SOUND, "POWER = VALUE", "-1", ""),
    "augmented": (SOUND, "POWER *= VALUE", "2", ""),
    "loop variable": (SOUND, "for POWER in [VALUE]: print(POWER)", "-1", ""),
    "with": (SOUND, "with torch.no_grad():\n    POWER = VALUE", "-1", ""),
    "walrus": (SOUND, "print(POWER := VALUE)", "-1", ""),
    "swallowed": (SOUND, "try: POWER = VALUE\nexcept Exception: pass", "-1", ""),
    "main": (SOUND, "if __name__ == '__main__':\n    POWER = VALUE", "-1", ""),
    "timed": (SOUND, "%time POWER = VALUE", "-1", ""),
    "global": (SOUND + "\ndef tune(power):\n    global POWER\n    POWER = power", "tune(VALUE)", "-1", ""),
    "globals()": (SOUND, "globals().update(POWER=VALUE)", "-1", ""),
    "exec": (SOUND, "exec(f'POWER = {VALUE}')", "-1", ""),
    "method": (CONFIGURED, "cfg.update(power=VALUE)", "-1", ""),
    "alias": (CONFIGURED + "\nsame = cfg", "same['power'] = VALUE", "-1", ""),
    "in a list": (CONFIGURED, "for each in [cfg]: each['power'] = VALUE", "-1", ""),
    "function": (f"{CONFIGURED}\n{HELPERS}", "done = tune(cfg, VALUE)", "-1", ""),
    "bound method": (CONFIGURED + "\nupdate = cfg.update", "update(power=VALUE)", "-1", ""),
    "lambda": (CONFIGURED, "list(map(lambda each: each.update(power=VALUE), [cfg]))", "-1", ""),
    "another name": (f"{CONFIGURED}\n{HELPERS}", "for step in [tune]: step(cfg, VALUE)", "-1", ""),
    "tensor": (
        f"POWER = torch.tensor(-0.5)\n{POWERED.replace('POWER', 'float(POWER)')}",
        "POWER.data.fill_(VALUE)",
        "-1",
        "",
    ),
    "neighbour": (CONFIGURED + "\nimport helpers", "done = helpers.tune(cfg, VALUE)", "-1", ""),
    "decorator": (
        f"{CLASSES}\n{ADDS}before = Mixer.forward",
        "@add_to(Mixer if VALUE else None)\n" + UNSCALED.replace("VALUE", "1"),
        "1",
        "",
    ),
    "class attribute": (CLASSES, "Mixer.size = property(lambda _, size=VALUE: size, lambda *_: None)", "1", ""),
    "library": (
        CLASSES + "\nfrom torch import Tensor as T",
        "T.softmax = lambda x, dim, by=VALUE: torch.softmax(by * x, dim)",
        "3",
        "",
    ),
    "loop": (BUILT, "for index, layer in enumerate(model.layers): layer.mixer.size = VALUE", "1", ":model"),
    "part": (BUILT + "\nmixer = model.layers[0].mixer", "setattr(mixer, 'size', VALUE)", "1", ":model"),
    "getter": (BUILT + "\ndef first(net): return net.layers[0]", "first(model).mixer.size = VALUE", "1", ":model"),
    "apply": (BUILT, "model.apply(lambda module, size=VALUE: setattr(module, 'size', size))", "1", ":model"),
    "hook": (
        BUILT,
        "handle = model.layers[0].mixer.register_forward_pre_hook(lambda m, _, s=VALUE: setattr(m, 'size', s))",
        "1",
        ":model",
    ),
    "environment": (
        "import os\nos.environ['VIT_POWER'] = '-0.5'\n" + POWERED.replace("POWER", "float(os.environ['VIT_POWER'])"),
        "os.environ['VIT_POWER'] = str(VALUE)",
        "-1",
        "",
    ),
}


@pytest.fixture
def undone(monkeypatch):
    """What the notebooks below change in this process."""
    monkeypatch.setattr(torch.Tensor, "softmax", torch.Tensor.softmax)
    monkeypatch.setenv("VIT_POWER", "")
    yield
    sys.modules.pop("helpers", None)


@pytest.mark.parametrize("name", SPOILERS)
def test_a_statement_that_changes_the_model_is_run(name, judge, notebook, undone):
    before, statement, value, target = SPOILERS[name]
    Path("helpers.py").write_text(HELPERS)
    Path("value.json").write_text(value)
    impl = notebook(before, "import json\nvalue = json.load(open('value.json'))", statement.replace("VALUE", "value"))
    assert judge(impl + target, "scaling.attention").status == "failed"


@pytest.mark.parametrize("name", SPOILERS)
def test_one_that_cannot_be_run_is_named(name, examine, notebook, undone):
    before, statement, _, target = SPOILERS[name]
    Path("helpers.py").write_text(HELPERS)
    result = examine(notebook(before, statement.replace("VALUE", "data.value")) + target, clauses=["shape.output"])
    assert re.search(r"at my vit.ipynb:cell 6:\d", result.error or "no error")


@pytest.mark.parametrize(
    "statement",
    [
        "POWER = !cat power.txt",
        "%run missing.py",
        "POWER = -1\nprint f'newer syntax'",
        "from missing_settings import *",
        "while True: POWER = -1",
        "POWER = float(Path('power.txt').write_text('lost'))",
        "POWER = -1 if Net()(torch.ones(1, 3, 16, 16)).sum().backward() is None else -0.5",
        "open('power.txt', 'w').write('-1')\nPOWER = float(open('power.txt').read())",
    ],
)
def test_what_is_stopped_or_unknown_leaves_no_stale_value(statement, examine, notebook):
    Path("power.txt").write_text("-0.5")
    result = examine(notebook(f"from pathlib import Path\n{SOUND}", statement), clauses=["shape.output"], time_limit=8)
    assert "my vit.ipynb:cell 6:" in result.error and Path("power.txt").read_text() == "-0.5"


def test_a_module_that_a_cell_would_write_anew_is_not_taken_from_the_disk(examine, judge, notebook, undone):
    Path("helpers.py").write_text("POWER = -0.5\n")
    cells = ("from helpers import POWER", POWERED)
    assert "helpers.py is not what this cell" in examine(notebook("%%writefile helpers.py\nPOWER = -1", *cells)).error
    assert judge(notebook("%%writefile helpers.py\nPOWER = -0.5", *cells), "scaling.attention").status == "passed"


def test_a_tag_vouches_for_a_cell(examine, judge, notebook):
    impl = notebook(CONFIGURED, "not_installed_anywhere.track(cfg)")
    assert "give its cell the tag `skip-execution`" in examine(impl).error
    content = nbformat.read(impl, 4)
    content.cells[-1].metadata.tags = ["skip-execution"]
    nbformat.write(content, impl)
    assert judge(impl, "scaling.attention").status == "passed"


TUTORIAL = (
    """%matplotlib inline
%load_ext autoreload
import os, random, wandb_not_installed as wandb, seaborn_not_installed as sns
import matplotlib.pyplot as plt, numpy as np
from torch.utils.data import DataLoader
from helpers import report
try:
    from google.colab import userdata
except ImportError:
    !pip install -q colab
    import torch, google.colab
os.environ["WANDB_API_KEY"] = userdata.get("key")
plt.rcParams["figure.dpi"] = 100
torch.backends.cudnn.benchmark = False
torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
class_names = ["cat", "dog", "eel"]
class CFG:
    power, batch_size = -0.5, 4
    files = os.listdir("/no/such/input")
wandb.init(config=cfg)""",
    """class Pictures(torch.utils.data.Dataset):
    def __init__(self, files, cfg): self.files, self.cfg = sorted(files), cfg
pictures = Pictures(data.files, cfg)
pictures.transform = None
loader = DataLoader(pictures, batch_size=CFG.batch_size, shuffle=True)
images, labels = next(iter(loader))
for i, (x, label) in enumerate(zip(images, labels)):
    name = class_names[label]
    plt.imshow(x.permute(1, 2, 0)), plt.title(name)
plt.bar(class_names, data.counts)
plt.show()""",
    CLASSES.replace("self.size**-0.5", "self.size ** (cfg['power'] + CFG.power + 0.5)")
    .replace("num_classes=10", "num_classes=len(class_names)")
    .replace("x = x + self.table", "x = x + self.table.to(device)"),
    """model = Net(depth=1).to(device)
print(model, sum(p.numel() for p in model.parameters()))
optimizer = torch.optim.AdamW(model.parameters(), lr=cfg["lr"])
history = []
def train(model, loader, optimizer):
    model.train()
    for x, y in loader:
        x, y = x.to(device), y.to(device)
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad(); loss.backward(); optimizer.step()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        history.append(loss.item())
for epoch in range(100):
    train(model, loader, optimizer)
    wandb.log({"epoch": epoch})
    torch.save(model.state_dict(), "best.pt")
model.load_state_dict(torch.load("best.pt"))
model.eval()
report(cfg, history)
with torch.no_grad():
    predictions = [model(x.to(device)).argmax(1) for x, _ in loader]
features = model.layers(model.cut(images))
features.squeeze_(0)
sns.scatterplot(features)
sns.heatmap(model.table.detach())
sns.heatmap(predictions, xticklabels=class_names)
figure, axes = plt.subplots()
axes.set_xticks(range(len(predictions)), class_names)""",
)


@pytest.mark.parametrize("target", ["", ":model"])
def test_a_tutorial_gets_its_model_judged(target, examine, notebook, undone):
    Path("helpers.py").write_text(HELPERS)
    Path("best.pt").write_text("a week of training")
    impl = notebook('cfg = {"power": -0.5, "lr": 0.1}', *TUTORIAL)
    result = examine(impl + target, examples=1, clauses=["scaling.attention"])
    assert result.error is None and "passed" in [check.status for check in result.checks]
    assert Path("best.pt").read_text() == "a week of training"


def test_an_argument_replaces_a_global_that_could_be_computed(examine, notebook):
    result = examine(notebook(f"{SIZES}num_classes = 10", OF_GLOBALS), {"num_classes": 7}, clauses=["shape.output"])
    assert "[2, 7]" in result.checks[0].message


def test_a_built_model_is_not_ported_without_the_training_that_was_left_out(notebook):
    assert vitspec.to_reference(notebook(BUILT, "print(model)") + ":model", in_process=True) is not None
    with pytest.raises(
        VitspecError, match=r"weights of my vit.ipynb:model: they may be changed .* at my vit.ipynb:cell 6:1"
    ):
        vitspec.to_reference(notebook(BUILT, "model.load_state_dict(torch.load('no.pt'))") + ":model", in_process=True)
