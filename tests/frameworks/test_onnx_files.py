"""Files that are damaged, foreign or not self-contained, and extras that are not installed."""

import subprocess
import sys

import pytest
from exporting import exported, small_timm
from foreign_helpers import check_of, judged, needs

from vitspec.frameworks import registry

onnx_needed = needs("onnx", "onnxruntime")


@pytest.fixture(scope="module")
def content(tmp_path_factory):
    exported(small_timm(depth=1), path := tmp_path_factory.mktemp("onnx") / "model.onnx")
    return path.read_bytes()


def saved(content, path, change=None, location=None):
    """With `location`, its weights are in model.data, and it says that they are there."""
    import onnx

    proto = onnx.load_model_from_string(content)
    if change:
        change(proto.graph)
    path.parent.mkdir(exist_ok=True)
    onnx.save(proto, path, save_as_external_data=location is not None, location="model.data")
    for tensor in proto.graph.initializer:
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = location
    path.write_bytes(proto.SerializeToString())
    return str(path)


@onnx_needed
@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda whole: whole[: len(whole) // 2], "truncated, damaged or not an ONNX model"),
        (lambda _: b"", "It has 0 bytes"),
        (lambda _: b"PK\3\4 a zip archive", "not an ONNX model"),
        (
            lambda _: b"version https://git-lfs.github.com/spec/v1\noid sha256:" + 64 * b"a" + b"\nsize 9\n",
            "git lfs pull",
        ),
    ],
)
def test_a_file_that_is_no_model(tmp_path, content, damage, said):
    (path := tmp_path / "model.onnx").write_bytes(damage(content))
    assert said in judged(str(path)).error


@onnx_needed
@pytest.mark.parametrize("way", ["../model.data", "absolute", "link"])
def test_external_data_is_read_from_the_models_folder_alone(tmp_path, content, way):
    location = {"absolute": str(tmp_path / "model.data"), "link": "model.data"}.get(way, way)
    path = saved(content, tmp_path / "inner" / "model.onnx", location=location)
    (tmp_path / "inner" / "model.data").rename(tmp_path / "model.data")
    if way == "link":
        (tmp_path / "inner" / "model.data").symlink_to(tmp_path / "model.data")
    assert "leads out of its own folder" in judged(path).error


@onnx_needed
def test_external_data_that_is_cut_short_or_missing(tmp_path, content):
    path, data = saved(content, tmp_path / "model.onnx", location="model.data"), tmp_path / "model.data"
    assert check_of(judged(path, "shape.output"), "shape.output").status == "passed"
    data.write_bytes(data.read_bytes()[:5000])
    assert "model.data, the external data of" in judged(path).error
    data.unlink()
    assert "'model.data', which is missing" in judged(path).error


@onnx_needed
def test_an_unknown_operator_is_unverified_with_its_name_and_place(tmp_path, content):
    def change(graph):
        node = next(node for node in graph.node if node.op_type == "Softmax")
        node.op_type, node.domain = "Sparsemax", "lab"

    result = judged(saved(content, tmp_path / "model.onnx", change))
    assert result.verdict == "unverified"
    assert all("lab.Sparsemax (node /blocks/blocks.0/attn/Softmax)" in check.message for check in result.checks)


@onnx_needed
def test_a_tensor_that_does_not_fit_is_named(tmp_path, content):
    def change(graph):
        tensor = next(tensor for tensor in graph.initializer if list(tensor.dims) == [24, 96])
        tensor.dims[:], names[:] = [96, 24], [tensor.name]

    names = []
    error = judged(saved(content, tmp_path / "model.onnx", change)).error
    assert f"`{names[0]}` [96, 24]" in error


@onnx_needed
@pytest.mark.parametrize(("value", "said"), [("nothing", "gives the value `nothing`"), (None, "in a circle")])
def test_nodes_that_have_no_order(tmp_path, content, value, said):
    def change(graph):
        next(node for node in graph.node if node.op_type == "Softmax").input[0] = value or graph.output[0].name

    assert said in judged(saved(content, tmp_path / "model.onnx", change)).error


@onnx_needed
def test_a_further_input_needs_a_value(tmp_path, content):
    import onnx

    def change(graph):
        graph.input.append(onnx.helper.make_tensor_value_info("steps", onnx.TensorProto.INT64, []))

    path = saved(content, tmp_path / "model.onnx", change)
    assert "Add --vit-call-arg steps=VALUE" in judged(path).error
    assert check_of(judged(path, "shape.output", call_arguments={"steps": 3}), "shape.output").status == "passed"


def test_a_dotted_name_may_end_like_a_file():
    assert not registry.is_model_file("torch.onnx")
    assert registry.is_model_file("no_such_model.onnx")


WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["onnx", "onnxruntime", "jax", "flax", "equinox", "keras"]))
import vitspec
vitspec.assert_conforms("vitspec:ViT", examples=1)
for impl in sys.argv[1:]:
    try:
        vitspec.describe(impl)
    except vitspec.VitspecError as error:
        print(error)
"""


def test_torch_needs_no_extra_and_a_missing_one_gives_its_command(tmp_path):
    files = {"a.onnx": "", "b.py": "import flax.linen", "c.py": "from keras import layers"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    done = subprocess.run([sys.executable, "-c", WITHOUT_EXTRAS, *files], cwd=tmp_path, capture_output=True, text=True)
    commands = [line.rpartition(": ")[2] for line in done.stdout.splitlines()]
    assert commands == [f"pip install 'vitspec[{extra}]'" for extra in ("onnx", "jax", "keras")], done.stderr
