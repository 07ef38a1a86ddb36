"""`--vit-device`. "cpu:0" takes the accelerator's rules without one, and "cuda" is used where there is a GPU."""

import pytest
import torch

from tests.models.editable import Net
from vitspec.compat import allows_tf32, full_float32
from vitspec.tracing.weights import ModelContents

CLAUSES = ("equivalence.paths", "equivalence.precision")
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
LINE = "\n        "
BUILT, ADDED = "self.head = nn.Linear(dim, num_classes)", "x = x + self.table"
WEIGHED = "mixed = weights @ v"
ON_ITS_DEVICE = ADDED, f"{ADDED} + torch.zeros(1, device=self.device, dtype=x.dtype)"
CUT = "x = self.cut(images).flatten(2).mT"

SOUND = {
    "plain": (),
    "fused": (WEIGHED, "mixed = F.scaled_dot_product_attention(q, k, v)"),
    "told its device": ("=10):", "=10, device='cpu'):", BUILT, f"{BUILT}{LINE}self.device = device", *ON_ITS_DEVICE),
    "notes its device": (BUILT, f"{BUILT}{LINE}self.device = self.token.device", *ON_ITS_DEVICE),
    "sets cudnn's flags": (CUT, f"with torch.backends.cudnn.flags(enabled=True):{LINE}    {CUT}"),
}
# These only warn, on any device.
COARSE = {
    "crashes in bfloat16": (ADDED, f"{ADDED}.float()"),
    "casts to bfloat16": ("scores.softmax(-1)", "scores.bfloat16().softmax(-1).to(v.dtype)"),
}
FAULTY_ON_A_GPU = {
    "is_causal": (WEIGHED, "mixed = F.scaled_dot_product_attention(q, k, v, is_causal=q.is_cuda)"),
    "torch.zeros": (ADDED, f"{ADDED} + torch.zeros(x.shape[-1], dtype=x.dtype)"),
    "self.waves": (BUILT, f"{BUILT}{LINE}self.waves = torch.ones(dim)", ADDED, f"{ADDED} + self.waves.to(x.dtype)"),
}


@pytest.fixture(params=["cpu:0", pytest.param("cuda", marks=NO_GPU)])
def device(request):
    return request.param


def checks_on(device, path, examine):
    return [check for check in examine(path, clauses=CLAUSES, device=device).checks if check.id in CLAUSES]


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_model_passes_on_a_device(name, device, edited, examine):
    paths, precision = checks_on(device, edited(*SOUND[name]), examine)
    assert paths.status == "passed" and f"kernels of {device}, in float32, bfloat16, float16" in paths.message
    # cudnn's flags switch TF32 on, which is coarse.
    assert precision.status == "passed" or ("cudnn" in name and (device, precision.status) == ("cuda", "warned"))


@pytest.mark.parametrize("name", COARSE)
def test_what_only_warns_on_the_cpu_only_warns_on_a_device(name, device, edited, examine):
    for where in ("cpu", device):
        assert [check.status for check in checks_on(where, edited(*COARSE[name]), examine)] == ["passed", "warned"]


@NO_GPU
@pytest.mark.parametrize("text", FAULTY_ON_A_GPU)
def test_a_fault_of_the_gpu_alone_is_shown_at_its_line(text, edited, examine):
    paths, _ = checks_on("cuda", edited(*FAULTY_ON_A_GPU[text]), examine)
    assert paths.status == "failed" and text in paths.location.source


def on_the_device_alone(line):
    """Edits by which the attention knows its device, and takes `line` for its weighted sum on any but "cpu"."""
    branch = f"{WEIGHED}{LINE}if self.device != 'cpu':{LINE}    {line}"
    return "self.out = ", f"self.device = 'cpu'{LINE}self.out = ", WEIGHED, branch


@pytest.mark.parametrize(
    "line", ["mixed = 3 * F.scaled_dot_product_attention(q, k, v, is_causal=True)", "mixed = mixed.view(7, -1)"]
)
def test_a_path_that_only_the_device_takes_is_judged_at_its_line(line, device, edited, examine):
    paths, _ = checks_on(device, edited(*on_the_device_alone(line)), examine)
    assert paths.status == "failed" and paths.location.source == line


@pytest.mark.parametrize(("allow_tf32", "status"), [(True, "passed"), (False, "failed")])
def test_the_rounding_of_tf32_is_no_fault_of_a_model_that_asks_for_it(allow_tf32, status, edited, examine):
    """float16 has the 10 bits of TF32, so a cast to it stands in for a GPU's rounding."""
    line = f"with torch.backends.cudnn.flags(allow_tf32={allow_tf32}): mixed = mixed.half().to(v)"
    assert checks_on("cpu:0", edited(*on_the_device_alone(line)), examine)[0].status == status


def test_a_model_is_moved_by_its_own_method_and_comes_back():
    class Noting(Net):
        def to(self, device):
            self.moved_to = device
            return super().to(device)

    model = Noting()
    table, contents = model.table, ModelContents(model)
    with contents.swapped_in(contents.own(), device="meta"):
        assert model.moved_to == "meta" and model.table.is_meta
    assert model.table is table and not table.is_meta and not hasattr(model, "moved_to")


def flags():
    backends = torch.backends
    newer = (backends, backends.cudnn, backends.cuda.matmul, getattr(backends.cudnn, "conv", None))
    older = torch.get_float32_matmul_precision(), backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32
    return older, [backend.fp32_precision for backend in newer if hasattr(backends, "fp32_precision")]


@pytest.mark.parametrize(("precision", "in_cudnn"), [("highest", True), ("medium", False), ("high", True)])
def test_both_kinds_of_flag_are_switched_off_and_put_back(precision, in_cudnn):
    torch.set_float32_matmul_precision(precision)
    torch.backends.cudnn.allow_tf32 = in_cudnn
    try:
        before = flags()
        with full_float32():
            assert flags()[0] == ("highest", False, False) and not allows_tf32()
            with torch.backends.cudnn.flags(enabled=True):
                assert allows_tf32()
            assert not allows_tf32()
        assert flags() == before
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = True
