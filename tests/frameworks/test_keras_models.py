import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from foreign_helpers import check_of, edited, imported, judged, needs, troubles

import vitspec

pytestmark = needs("keras")


@pytest.mark.apart
@pytest.mark.parametrize("named", ["", ":Subclassed"])
def test_a_sound_model_passes(tmp_path, named):
    result = judged(edited(tmp_path, "keras_vit") + named)
    assert not troubles(result)
    assert result.summary.case.startswith(named[1:] or "build_model")
    assert check_of(result, "training.dropout").status == "passed"


@pytest.mark.apart
@pytest.mark.parametrize(
    ("named", "old", "new", "clause"),
    [
        ("", "tokens = tokens + layers.Multi", "tokens = layers.Multi", "structure.residual"),
        ("", "(layers.Dense(dim)(hidden))", "(layers.Dense(dim)(hidden), training=True)", "training.eval"),
        (
            ":Subclassed",
            "self.attend(normed, normed)",
            "self.attend(normed, normed, use_causal_mask=True)",
            "permutation.reach",
        ),
    ],
)
def test_a_fault_is_found_at_the_users_line(tmp_path, named, old, new, clause):
    check = check_of(judged(edited(tmp_path, "keras_vit", old, new) + named, clause), clause)
    assert check.status == "failed"
    assert new in check.location.source


@pytest.mark.apart
def test_saved_weights_become_the_reference(tmp_path):
    path = edited(
        tmp_path, "keras_vit", "class Positions", '@keras.saving.register_keras_serializable("t")\nclass Positions'
    )
    model, images = imported(path).build_model(), torch.rand(2, 3, 8, 8)
    model.save_weights(tmp_path / "a.weights.h5")
    model.save(tmp_path / "a.keras")
    expected = model(images.movedim(1, -1)).detach()
    for given, weights in ((path, tmp_path / "a.weights.h5"), (str(tmp_path / "a.keras"), None), (model, None)):
        reference = vitspec.to_reference(given, weights=weights, in_process=True)
        assert np.allclose(reference(images).detach(), expected, atol=1e-5)
    (tmp_path / "cut.keras").write_bytes((tmp_path / "a.keras").read_bytes()[:999])
    assert "Keras cannot load" in judged(str(tmp_path / "cut.keras")).error


def test_the_command_puts_keras_on_torch_whatever_the_file_asks_for(tmp_path):
    asks = 'import os\nos.environ["KERAS_BACKEND"] = "tensorflow"\nimport keras\n'
    edits = (
        "import keras\n",
        asks,
        "def build_model",
        "def wire",
        "tokens = tokens + layers.Multi",
        "tokens = layers.Multi",
    )
    path = edited(tmp_path, "keras_vit", *edits, append="\nmodel = wire()\n")
    command = [sys.executable, "-m", "vitspec", "check", path, "--vit-examples=1", "--vit-json=out.json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout
    assert json.loads((tmp_path / "out.json").read_text())["results"][0]["cause"] == "structure.residual"
    assert "tokens = layers.MultiHeadAttention" in done.stdout
