"""The cases with which the ONNX standard tests a backend. Each comes out right, or is refused as untranslated."""

import warnings

import numpy as np
import pytest
import torch
from foreign_helpers import needs

from vitspec.frameworks.arrays import as_tensor
from vitspec.frameworks.translation import Untranslated

pytestmark = needs("onnx", "onnxruntime")

LEAST_RIGHT = 1200  # with onnx 1.24
ONCE_WRONG = """
    attention_23_boolmask_fullymasked_row_nan_robustness resize_downsample_sizes_linear_pytorch_half_pixel
    resize_downsample_scales_linear_antialias reduce_log_sum_exp_float16_large_sum averagepool_2d_pads maxpool_2d_pads
    constant_pad_negative_pads negative_pad_reflect reduce_max_empty_set
"""


@pytest.fixture(scope="module")
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they overflow on purpose
        return collect_testcases()


def as_torch(value):
    import onnx

    if isinstance(value, list):
        return [as_torch(part) for part in value]
    if isinstance(value, onnx.TensorProto):
        value = onnx.numpy_helper.to_array(value)
    return None if value is None else as_tensor(value)


def outputs_of(case, path, wide):
    """The case's tensors are stored in the file, so that their types are read as a model's would be."""
    import onnx

    from vitspec.frameworks.onnx.graph import graph_of
    from vitspec.frameworks.onnx.reading import read

    proto, others = onnx.load_model_from_string(case.model.SerializeToString()), {}
    for declared, value in zip(proto.graph.input, case.data_sets[0][0], strict=True):
        if not declared.type.HasField("tensor_type"):
            others[declared.name] = value
            continue
        is_proto = isinstance(value, onnx.TensorProto)
        proto.graph.initializer.append(value if is_proto else onnx.numpy_helper.from_array(np.asarray(value)))
        proto.graph.initializer[-1].name = declared.name
    onnx.save(proto, path)
    program = graph_of(read(path)).program(wide)
    return program.run({name: as_torch(value) for name, value in others.items()})


def assert_right(actual, expected, case, wide):
    if not isinstance(expected, torch.Tensor):
        for ours, theirs in zip(actual or (), expected or (), strict=True):
            assert_right(ours, theirs, case, wide)
        return
    rounding = 0
    if expected.is_floating_point() and expected.numel():
        # A sum in another order is off by a rounding of its largest term, which the cases allow no small result.
        rounding = torch.finfo(expected.dtype).eps * float(expected.nan_to_num(0, 0, 0).abs().max())
    if wide and actual.is_floating_point():
        actual = actual.to(expected.dtype)
    torch.testing.assert_close(actual, expected, rtol=case.rtol, atol=max(case.atol, rounding), equal_nan=True)


@pytest.mark.parametrize("wide", [False, True], ids=["in the file's types", "in float64"])
def test_no_node_case_is_wrong_or_crashes(cases, tmp_path, wide):
    right, troubles = set(), {}
    for case in cases:
        try:
            actual = outputs_of(case, tmp_path / "case.onnx", wide)
            assert_right(actual, as_torch(list(case.data_sets[0][1])), case, wide)
            right.add(case.name.removeprefix("test_"))
        except Untranslated:
            continue
        except Exception as error:
            troubles[case.name] = repr(error)
    assert troubles == {}
    assert len(right) >= LEAST_RIGHT
    assert right >= set(ONCE_WRONG.split())
