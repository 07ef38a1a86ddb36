import torch

from tests.models.variants import Variant
from vitspec.config.settings import Settings
from vitspec.porting.conversion import port, verify
from vitspec.porting.messages import Request
from vitspec.porting.sides import open_model, recovered
from vitspec.tracing.weights import ModelContents
from vitspec.workers.progress import report

VARIANT = "tests.models.variants:Variant"


def trained(model, seed=1):
    """With weights that all differ, as after training."""
    contents = ModelContents(model)
    for name, tensor in contents.draw(seed).items():
        contents.tensors[name].data.copy_(tensor)
    return model.eval()


def side(model, label="A", shape=(3, 16, 16)):
    return recovered_here(model, label, input_shape=shape)


def recovered_here(model, label, **settings):
    """In this process, so that the side outlasts the `with`."""
    with open_model(Request(model, Settings(in_process=True, **settings)), label, report) as opened:
        return recovered(opened, report)


def ported(source, target, shape=(3, 16, 16)):
    """Convert, verify, and load the result into `target`."""
    result = port(side(source, "A", shape), side(target, "B", shape))
    verify(result, result.state)
    target.load_state_dict(result.state, strict=True)
    return result


def variant(seed=1, **options):
    return trained(Variant(**options), seed)


def images(shape=(3, 16, 16), dtype=torch.float64):
    return torch.randn(3, *shape, generator=torch.Generator().manual_seed(5)).to(dtype)


def error(actual, expected):
    return float(((actual - expected).abs().max() / expected.abs().max()).detach())


def bits(state):
    return {
        key: (tensor.dtype, tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes())
        for key, tensor in state.items()
    }
