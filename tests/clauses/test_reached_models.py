"""A ViT is judged wherever it sits and however it is called, and a call that vitspec got wrong is never a fault."""

import re
import runpy
import shlex
import socket
from pathlib import Path
from textwrap import dedent

import pytest
import torch

import vitspec
from tests.models.editable import Net
from vitspec.config.options import apply, from_command_line
from vitspec.config.settings import Settings
from vitspec.implementations.loading import load

LINE = "\n        "
END = "return self.head(pooled)\n"
FORWARD = "def forward(self, images):"
NO_SCALE = ("scores * self.size**-0.5", "scores")
FEW = ["shape.output", "shape.patches", "scaling.attention", "scaling.parameters", "equivalence.forward"]
TOWERS = """

class Towers(nn.Module):
    def __init__(self, embed_dim, vocabulary, image_size=16, patch_size=4, vision_width=32, heads=4, dropout=0.0):
        super().__init__()
        self.sight = Net(image_size, patch_size, vision_width, 2, heads, embed_dim)
        self.words, self.forget = nn.EmbeddingBag(vocabulary, embed_dim), nn.Dropout(dropout)

    def encode(self, images):
        return self.sight(images)

    def forward(self, images, words):
        return self.encode(images) @ self.forget(self.words(words)).T
"""


def passed(result):
    return {check.id for check in result.checks if check.status == "passed"}


def taking(parameters, first_line="pass"):
    return FORWARD, f"def forward(self, {parameters}):{LINE}{first_line}"


@pytest.mark.parametrize("target", ["", ":Towers.sight", ":Towers.encode"])
def test_one_tower_is_judged_and_not_by_the_arguments_of_the_other(target, examine, edited):
    result = examine(edited(END, END + TOWERS) + target, examples=1)
    assert result.verdict == "pass", result.error or result.cause
    assert any("its part sight was checked" in note for note in result.notes) == (target == "")
    assert not any("Spare" in note for note in result.notes)
    faulty = examine(edited(END, END + TOWERS, *NO_SCALE) + target, examples=1, clauses=["scaling.attention"])
    assert faulty.cause == "scaling.attention"


def test_a_model_that_always_crashes_does_not_pass_for_the_sake_of_a_part(examine, edited):
    wrapper = TOWERS.replace("images, words", "images").replace("self.words(words)", "images")
    result = examine(edited(END, END + wrapper))
    assert result.verdict == "error" and "self.forget(images)" in result.error


@pytest.mark.parametrize(
    ("edit", "settings", "note"),
    [
        (taking("images", "images = images.permute(0, 3, 1, 2)"), {}, "images.movedim(1, -1)"),
        (taking("images", "images = images.permute(0, 3, 1, 2)"), {"input_shape": (16, 16, 3)}, "movedim"),
        ((*taking("images", "images = images[:, None]"), "Conv2d(3", "Conv2d(1"), {}, "images[:, 0]."),
        (taking("batch", "images = batch['eyes']['left']"), {}, "model({'eyes': {'left': images}})"),
        (taking("images, mode", "assert mode == 'on'"), {"call_arguments": {"mode": "on"}}, ""),
        (taking("is_on: bool, images", "assert is_on is True"), {"call_arguments": {"is_on": True}}, ""),
        (taking("pair", "images, _ = pair"), {"call": lambda model, images: model((images, None))}, ""),
    ],
)
def test_another_call(edit, settings, note, examine, edited):
    result = examine(edited(*edit), clauses=FEW, **settings)
    assert passed(result) == set(FEW), result.error
    assert note in " ".join(result.notes)


def test_faults_of_a_channels_last_model_are_at_its_own_lines(examine, edited):
    cut = "x = self.cut(images.permute(0, 3, 1, 2).reshape(len(images), -1, self.cut.in_features))"
    linear = "nn.Conv2d(3, dim, patch_size, patch_size)", "nn.Linear(3 * patch_size**2, dim)"
    checks = taking("images", f"assert images.shape[-1] == 3{LINE}images -= 0.5")
    path = edited(*linear, "x = self.cut(images).flatten(2).mT", cut, *checks)
    result = examine(path, examples=1, clauses=["shape.patches"])
    assert result.cause == "shape.patches" and result.checks[2].location.source == cut
    writing = edited(*taking("images", "images = images.sub_(0.5).permute(0, 3, 1, 2)"))
    assert examine(writing, examples=1, clauses=["training.state"]).cause == "training.state"


@pytest.mark.parametrize(
    ("edit", "says"),
    [
        (taking("images, mode", "assert {'logits': 1}[mode]"), "needs mode besides the images"),
        (taking("images, keep: bool", "assert keep is False"), "needs keep besides the images"),
        (taking("images, labels", "assert len(labels.long()) == len(images)"), "needs labels"),
        (taking("batch", "images, _ = batch"), "ran on none of the inputs"),
    ],
)
def test_what_never_ran_is_an_error_whose_advice_works(edit, says, examine, edited, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    impl = edited(*edit)
    result = examine(impl)
    assert result.verdict == "error" and says in result.error
    assert re.search(r"called model\(images\) with model = Net\(.*\) and images of shape \[2, 3, ", result.error)
    assert re.search(r"net_0\.py:\d+ \(`", result.error)
    advice = dedent(result.error.partition("\n")[2])
    if advice.startswith("vitspec check"):
        impl, *flags = shlex.split(advice)[2:]
        options = {"call-arg": [flag.removeprefix("--vit-call-arg=") for flag in flags]}
    else:
        Path("call.py").write_text(advice)
        options = {"call": re.search(r"--vit-call (\S+)", result.error)[1]}
    settings = apply(Settings(), from_command_line(None, options))
    again = examine(impl, clauses=FEW, call=settings.call, call_arguments=settings.call_arguments)
    assert passed(again) == set(FEW), again.error


@pytest.mark.parametrize(
    "wrapper",
    [
        TOWERS.replace("self.words, self.forget =", f"self.twin = Net(){LINE}self.words, self.forget ="),
        "\n\nclass Task(Net):\n    forward = nn.Module.forward\n    def logits(self, x): return Net.forward(self, x)\n",
    ],
)
def test_the_member_that_an_error_names_works(wrapper, examine, edited):
    path = edited(END, END + wrapper)
    error = examine(path + ":Task" * ("Task" in wrapper)).error
    named = re.search(r"as in (\S+)\.$", error)[1]
    assert passed(examine(named, clauses=FEW)) == set(FEW)


def test_a_head_that_the_call_leaves_aside_is_no_fault(examine, edited):
    path = edited(*taking("images, mode"), END, "return {'logits': self.head(pooled), 'features': pooled}[mode]\n")
    result = examine(path, examples=1, clauses=["training.parameters"], call_arguments={"mode": "features"})
    assert passed(result) == {"training.parameters"}


def test_a_model_that_is_handed_its_parts_is_not_replaced_by_one_of_them(examine, edited):
    layers = "nn.Sequential(*(Layer(dim, heads) for _ in range(depth)))", "nn.Sequential(*layers)"
    error = examine(edited("self, image_size=16", "self, layers, image_size=16", *layers)).error
    assert "handed its parts" in error and "model = Net(layers=..., **sizes)" in error


def test_a_crash_at_every_size_is_an_error_at_its_line(examine, edited):
    error = examine(edited("x[:, 0]", "x.mean(-1)")).error
    assert "nothing was judged" in error and "`return self.head(pooled)`" in error


def test_a_model_that_wants_pixels_up_to_255_has_run(examine, edited):
    result = examine(edited(*taking("images", "assert images.max() > 20")), clauses=FEW)
    assert passed(result) == set(FEW)


def test_a_wrong_member_or_function_is_named(examine, edited):
    path = edited(END, END + TOWERS)
    assert "has no submodule or method 'sigth'. Did you mean sight" in examine(f"{path}:Towers.sigth").error
    assert "names no function" in examine(path, call=f"{path}:Net").error


@pytest.mark.parametrize(
    "neighbour",
    [
        "class Baseline(nn.Conv2d):\n    def __init__(self): raise SystemExit\n    def forward(self, x): ...",
        "class Teacher(Net):\n    def __init__(self): super().__init__(), ask()",
        "class Both(nn.Module):\n    def __init__(self): Net(), ask()\n    def forward(self, x): ...",
    ],
)
def test_a_neighbour_is_not_built(neighbour, edited):
    with socket.create_server(("127.0.0.1", 0)) as server:
        ask = f"\nimport socket\ndef ask(): socket.create_connection({server.getsockname()}).close()\n"
        implementation = load(edited(END, f"{END}\n{neighbour}{ask}"), Settings())
    assert implementation.build(implementation.cases()[0]).call.startswith("Net(")
    assert not any("could not be built" in note for note in implementation.notes)


def test_a_spare_layer_does_not_pass_in_place_of_the_model(tmp_path):
    (path := tmp_path / "ours.py").write_text(
        "import timm, torch\n"
        "from tests.models.editable import Mixer\n"
        "class Spare(Mixer):\n"
        "    def __init__(self, dim, heads, num_patches=4): super().__init__(dim, heads)\n"
        "class Ours(torch.nn.Sequential):\n"
        "    def __init__(self): super().__init__(timm.create_model('vit_tiny_patch16_224', img_size=32, depth=1))\n"
    )
    assert load(str(path), Settings()).plan.signature.opening == "Ours("


def test_the_python_functions_take_a_call():
    class Asking(Net):
        def forward(self, images, mode):
            return {"logits": super().forward(images)}[mode]

    model, images = Asking().eval(), torch.randn(2, 3, 16, 16)
    with pytest.raises(vitspec.VitspecError, match="needs mode") as caught:
        vitspec.describe(model)
    exec(str(caught.value).splitlines()[-1].strip(), {"vitspec": vitspec, "model": model})
    reference = vitspec.to_reference(model, call_arguments={"mode": "logits"})
    torch.testing.assert_close(reference(images), model(images, "logits"))
    assert vitspec.describe(model, call=lambda model, images: model(images, "logits")).architecture["depth"] == 2


def test_a_method_of_a_built_model_is_checked_on_a_copy(edited):
    towers = runpy.run_path(edited(END, END + TOWERS))["Towers"](8, 5)
    towers.sight.register_forward_hook(lambda module, *_: setattr(module, "has_run", True))
    vitspec.assert_conforms(towers.encode, examples=1)
    assert not hasattr(towers.sight, "has_run")


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        ("CLIPModel", "quick GELU"),
        ("Siglip2VisionModel", "no class token"),
        ("Qwen2_5_VisionTransformerPretrainedModel", "windows of 4x4"),
        ("Qwen3VLVisionModel", "2 copies of each patch"),
    ],
)
def test_a_tower_of_transformers(name, variant, examine):
    pytest.importorskip("transformers", "5.0")
    result = examine(f"transformers:{name}", examples=1, clauses=FEW[1:])
    assert passed(result) == set(FEW[1:]), result.error
    assert variant in result.summary.variants and result.max_error <= 1e-9
