"""Turn stored tensors into the numbers that they stand for, or refuse those that need a scale to be read.

`load_state_dict` casts whatever it is given, so it takes the codes of int8 or scaled float8 weights for the weights.
"""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vitspec.checkpoints.pickles import Unread, pickled_code
from vitspec.errors import VitspecError
from vitspec.naming import dtype_name, some

# A scale is chosen to stretch a tensor over float8's range, which ends at 240 or more. Weights stay far below that.
_STRETCHED = 1 / 8
_ADVICE = "Save the weights dequantised, or name the quantised model, whose layers hold the scales."


def is_float8(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.dtype.itemsize == 1


def dequantised(
    state: Mapping[str, Any], own: Mapping[str, Any], beside: Collection[str], path: Path
) -> dict[str, Any]:
    """`state` with dense tensors that mean to the model what they meant to the one that was saved.

    `own` is the model's `state_dict(keep_vars=True)`, and `beside` has the keys of the file that the model has no
    place for. A tensor that the model itself keeps quantised stays as it is.
    """
    plain = dict(state)
    integers, floats, narrow = [], [], []
    for key, stored in state.items():
        target = own.get(key)
        if not isinstance(target, Tensor) or target.is_quantized:
            continue
        if isinstance(stored, Unread):
            raise pickled_code(path, f"{key} is a {stored!r}")
        if not isinstance(stored, Tensor):
            continue
        if stored.is_meta:
            raise VitspecError(f"{path} has no values for {key}, which was saved from the meta device.")
        if stored.is_quantized:  # it carries its own scale
            plain[key] = stored.dequantize()
        elif stored.layout is not torch.strided and target.layout is torch.strided:
            plain[key] = stored.to_dense()
        elif is_float8(stored) and stored.dtype != target.dtype:
            narrow.append(key)
        elif not stored.is_floating_point() and target.is_floating_point() and _is_weight(target, stored):
            integers.append(key)
        elif stored.is_floating_point() and not target.is_floating_point() and not stored.equal(stored.round()):
            floats.append(key)
    if integers:
        raise VitspecError(
            f"{path} holds quantised weights: {some(integers)} are in {dtype_name(state[integers[0]].dtype)}, and "
            f"mean nothing without the scheme that made them. {_ADVICE}"
        )
    packed = [key for key in beside if "_packed_params" in key or _is_coded(state.get(key))]
    if packed and own.keys() - state.keys():
        raise VitspecError(f"{path} holds quantised layers, which the model lacks: {some(packed)}. {_ADVICE}")
    if floats:
        raise VitspecError(
            f"{path} holds fractions in {some(floats)}, where the model holds integers. Quantise the weights first, "
            "or name the model that is not quantised."
        )
    _check_unscaled({key: state[key] for key in narrow}, beside, path)
    return plain | {key: state[key].float() for key in narrow}


def _is_coded(stored: Any) -> bool:
    is_matrix = isinstance(stored, Tensor) and stored.ndim > 1
    return is_matrix and (is_float8(stored) or stored.dtype in (torch.int8, torch.uint8, torch.int32))


def _is_weight(target: Tensor, stored: Tensor) -> bool:
    """A buffer may be a mask or a count that was saved as bool or int64."""
    return isinstance(target, nn.Parameter) or stored.dtype is torch.int8


def _check_unscaled(narrow: Mapping[str, Tensor], beside: Collection[str], path: Path) -> None:
    """Raise if float8 tensors were divided by a scale, whether the file holds it or not."""
    owners = {f".{key.rpartition('.')[0]}." if "." in key else f".{key}" for key in narrow}
    scales = [key for key in dict.fromkeys(beside) if any(owner in f".{key}." for owner in owners)]
    if scales:
        raise VitspecError(
            f"{path} holds scaled float8 weights: {some(scales)} lie beside them, and the model has no place for "
            f"those. {_ADVICE}"
        )
    for key, tensor in narrow.items():
        try:
            largest = float(tensor.float().nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0.0
        except RuntimeError:  # such as float4, of which two numbers share a byte
            raise VitspecError(f"{path} holds {key} packed as {dtype_name(tensor.dtype)}. {_ADVICE}") from None
        if largest >= _STRETCHED * min(torch.finfo(tensor.dtype).max, torch.finfo(torch.float8_e4m3fn).max):
            raise VitspecError(
                f"{path} holds scaled float8 weights: {key} reaches {largest:g}, as a tensor does that was stretched "
                f"over the range of {dtype_name(tensor.dtype)}. {_ADVICE}"
            )
