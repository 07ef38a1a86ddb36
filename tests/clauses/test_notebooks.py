"""A notebook's definitions and constants run, and nothing else in it does."""

import json
import re
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from vitspec.reporting.github import annotations

EDITABLE = (Path(__file__).parents[1] / "models" / "editable.py").read_text()
IMPORTS, _, CLASSES = EDITABLE.partition("\n\n\n")
OF_GLOBALS = re.sub(r"self, image_size=.*\):", "self):", CLASSES)
SIZES = "image_size, patch_size = 16, 4\ndim = int(math.sqrt(1024))\ndepth = (5\n    % 3)\nheads = 4\n"
TRAINING = """%%time
model = Net()
optimiser = torch.optim.SGD(model.parameters(), 0.1)
for depth in range(10**9):
    open("trained", "w").close()
torch.save(model.state_dict(), "trained")
"""
DOWNLOAD = """import not_installed_anywhere, urllib.request
!wget "https://example.invalid/a file \\
    -O data.zip
files = !ls
data = urllib.request.urlretrieve(open("downloaded", "w").name)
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
