"""Give the tensors that transformers' `save_pretrained` wrote the names that they have in the model.

transformers 5 renames, splits and joins tensors between a model and its files. Only `from_pretrained` knows how.
"""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from vitspec.checkpoints.sets import State
from vitspec.compat import dtype_keyword, mismatched_shapes
from vitspec.implementations.running.remote_code import remote_code_refused
from vitspec.running.silence import silenced

_FIRST_MARK = 1000  # no constructor fills a tensor with such a number
_KEPT = (torch.int64, torch.bool)  # of indices and masks


def is_of_transformers(model: nn.Module) -> bool:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    return base is not None and isinstance(model, base)


def renamed(model: Any, stored: Mapping[str, Any]) -> State:
    """Return the tensors of `stored` under the keys of the model's state_dict, in their stored dtypes.

    Those that the model has no place for keep a key of their own, and those that `stored` lacks are left out.
    """
    tensors = {key: tensor for key, tensor in stored.items() if isinstance(tensor, Tensor)}
    dtypes = _stored_dtypes(model, tensors)
    own = model.state_dict()
    widest = torch.float64 if torch.float64 in dtypes.values() else torch.float32
    # transformers 4 cannot put integer codes into a parameter. They get their dtype back below.
    values = dict(tensors)
    for key, tensor in tensors.items():
        if tensor.dtype not in _KEPT:
            values[key] = tensor.to(widest)
    state, report = _through_from_pretrained(model, values, widest)
    for key, tensor in state.items():
        if key in dtypes:
            state[key] = tensor.to(dtypes[key])
        elif tensor.is_floating_point():  # the class lets a file lack it
            state[key] = own[key]
    # With the stored shape, the strict load that follows names these.
    for key, shape in mismatched_shapes(report).items():
        state[key] = torch.zeros(shape)
    for key in sorted(report["unexpected_keys"]):
        state[key] = tensors.get(key, torch.zeros(0))
    return state


def _stored_dtypes(model: Any, tensors: State) -> dict[str, torch.dtype]:
    """Return, for each floating-point entry of the model that comes from `tensors`, the dtype that it has there.

    from_pretrained casts all to one dtype, int8 codes too, and makes up those that the class lets a file lack. So it
    is first given tensors that are filled with a number for their dtype, which shows where each has gone.
    """
    dtypes = list(dict.fromkeys(tensor.dtype for tensor in tensors.values()))
    longest = max((tensor.numel() for tensor in tensors.values()), default=0)
    fills = {}  # the marks of one dtype all share this memory
    for number, dtype in enumerate(dtypes):
        fills[dtype] = torch.full([longest], _FIRST_MARK + number, dtype=torch.float32)
    marks = {key: fills[tensor.dtype][: tensor.numel()].view(tensor.shape) for key, tensor in tensors.items()}

    state, _ = _through_from_pretrained(model, marks, torch.float32)
    found = {}
    for key, marked in state.items():
        if not marked.is_floating_point() or not marked.numel():
            continue
        lowest = float(marked.min()) - _FIRST_MARK
        highest = float(marked.max()) - _FIRST_MARK
        if lowest == highest and lowest in range(len(dtypes)):
            found[key] = dtypes[int(lowest)]
        elif lowest >= 0:  # it was joined from several
            found[key] = torch.float32
    return found


def _through_from_pretrained(model: Any, tensors: State, dtype: torch.dtype) -> tuple[State, dict[str, Any]]:
    """Load `tensors` into a new model of the same class. Return the entries it took, and transformers' report."""
    options = {dtype_keyword(sys.modules["transformers"]): dtype, "ignore_mismatched_sizes": True}
    with remote_code_refused(), silenced(), torch.random.fork_rng(devices=()):
        other, report = type(model).from_pretrained(
            None, config=model.config, state_dict=dict(tensors), output_loading_info=True, **options
        )
    drawn = {*report["missing_keys"], *mismatched_shapes(report)}
    wanted = model.state_dict().keys() - drawn
    return {key: tensor for key, tensor in other.state_dict().items() if key in wanted}, report
