from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from vitspec.tracing.outputs import tensors

A, B = torch.zeros(1), torch.ones(1)


@dataclass
class Prediction:
    loss: object
    logits: object


@pytest.mark.parametrize(
    ("output", "names"),
    [
        (A, ["output"]),
        ((A, None, [B]), ["output.0", "output.2.0"]),
        ({"logits": A, "note": "text", "states": (B,)}, ["logits", "states.0"]),
        (namedtuple("Pair", "tokens pooled")(A, B), ["tokens", "pooled"]),
        (Prediction(None, A), ["logits"]),
        (SimpleNamespace(logits=A, _cache=B), ["logits"]),
        (None, []),
    ],
)
def test_outputs_are_flattened_in_order(output, names):
    found = tensors(output)
    assert list(found) == names
    assert not names or found[names[0]] is A
