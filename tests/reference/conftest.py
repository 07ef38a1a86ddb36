import pytest
import torch

from vitspec import ViT, shape_checks

# No two sizes are equal, so that a swapped axis cannot pass.
TINY = dict(image_size=(8, 15), patch_size=(4, 5), in_channels=3, num_classes=11, embed_dim=24, depth=2, num_heads=4)


@pytest.fixture(autouse=True)
def seeded_and_checked():
    torch.manual_seed(0)
    with shape_checks(True):
        yield


@pytest.fixture
def tiny():
    return lambda **overrides: ViT(**TINY | overrides)


@pytest.fixture
def images():
    return torch.randn(5, 3, 8, 15)


@pytest.fixture
def scramble():
    """Fresh models have zero biases, unit gains and nearly uniform attention, all of which would hide mistakes."""

    def scramble(module):
        for parameter in module.double().parameters():
            torch.nn.init.normal_(parameter, std=0.4)
        return module.eval()

    return scramble
