"""Turn stored tensors into the numbers that they stand for, or refuse those that need a scale to be read.

`load_state_dict` casts whatever it is given, so it takes the codes of int8 or scaled float8 weights for the weights.
"""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vitspec.checkpoints.pickles import UnreadObject, pickled_code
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
    """Return `state` with dense tensors that mean to the model what they meant to the one that was saved.

    `own` is the model's `state_dict(keep_vars=True)`, and `beside` has the keys of the file that the model has no
    place for. A tensor that the model itself keeps quantised stays as it is.
    """
    plain = dict(state)
    integer_codes = []  # the keys at which the file has integers for the model's floats
    fractions = []  # those at which it has fractions for the model's integers
    in_float8 = {}
    for key, stored in state.items():
        target = own.get(key)
        if not isinstance(target, Tensor) or target.is_quantized:
            continue
        if isinstance(stored, UnreadObject):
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
            in_float8[key] = stored
        elif not stored.is_floating_point() and target.is_floating_point() and _is_weight(target, stored):
            integer_codes.append(key)
        elif stored.is_floating_point() and not target.is_floating_point() and not stored.equal(stored.round()):
            fractions.append(key)

    if integer_codes:
        dtype = dtype_name(state[integer_codes[0]].dtype)
        raise VitspecError(
            f"{path} holds quantised weights: {some(integer_codes)} are in {dtype}, and "
            f"mean nothing without the scheme that made them. {_ADVICE}"
        )
    packed = [key for key in beside if "_packed_params" in key or _is_coded(state.get(key))]
    if packed and own.keys() - state.keys():
        raise VitspecError(f"{path} holds quantised layers, which the model lacks: {some(packed)}. {_ADVICE}")
    if fractions:
        raise VitspecError(
            f"{path} holds fractions in {some(fractions)}, where the model holds integers. Quantise the weights first, "
            "or name the model that is not quantised."
        )
    _check_unscaled(in_float8, beside, path)
    for key, tensor in in_float8.items():
        plain[key] = tensor.float()
    return plain


def _is_coded(stored: Any) -> bool:
    """Return whether an entry is a matrix in one of the dtypes in which quantised weights are kept."""
    if not isinstance(stored, Tensor) or stored.ndim < 2:
        return False
    return is_float8(stored) or stored.dtype in (torch.int8, torch.uint8, torch.int32)


def _is_weight(target: Tensor, stored: Tensor) -> bool:
    """Return whether stored integers stand for a weight. A buffer may be a mask or a count, as bool or int64."""
    return isinstance(target, nn.Parameter) or stored.dtype is torch.int8


def _check_unscaled(in_float8: Mapping[str, Tensor], beside: Collection[str], path: Path) -> None:
    """Raise if float8 tensors were divided by a scale, whether the file holds it or not."""
    owners = set(map(_owner_of, in_float8))
    scales = []
    for key in dict.fromkeys(beside):
        if any(owner in f".{key}." for owner in owners):
            scales.append(key)
    if scales:
        raise VitspecError(
            f"{path} holds scaled float8 weights: {some(scales)} lie beside them, and the model has no place for "
            f"those. {_ADVICE}"
        )
    for key, tensor in in_float8.items():
        if not tensor.numel():
            continue
        try:
            largest = float(tensor.float().nan_to_num(0, 0, 0).abs().max())
        except RuntimeError:  # such as float4, of which two numbers share a byte
            raise VitspecError(f"{path} holds {key} packed as {dtype_name(tensor.dtype)}. {_ADVICE}") from None
        if largest >= _STRETCHED * min(torch.finfo(tensor.dtype).max, torch.finfo(torch.float8_e4m3fn).max):
            raise VitspecError(
                f"{path} holds scaled float8 weights: {key} reaches {largest:g}, as a tensor does that was stretched "
                f"over the range of {dtype_name(tensor.dtype)}. {_ADVICE}"
            )


def _owner_of(key: str) -> str:
    """Return what the key of a tensor's scale would contain: the tensor's module, or its own name if it has none."""
    module, dot, _ = key.rpartition(".")
    if dot:
        return f".{module}."
    return f".{key}"
