"""A conversion loses nothing: there and back gives the same bits, and both models the same outputs."""

from dataclasses import replace
from functools import cache
from itertools import permutations

import pytest
import timm
import torch
import torchvision
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from port_helpers import bits, error, images, ported, side, trained, variant
from safetensors.torch import load, save

from tests.models.catalogue import SAME_ARCHITECTURE, VARIANTS
from tests.models.composer import compose, recipes
from tests.models.variants import Variant
from vitspec import ViT
from vitspec.porting.conversion import port, verify
from vitspec.porting.host import Host
from vitspec.tracing.outputs import tensors

SPELLINGS = SAME_ARCHITECTURE | {
    "variant": Variant,
    "class_token_last": lambda: Variant(class_token="last", fused=True),
    "reference": lambda: ViT(16, 4, 3, 5, 24, 2, 3, 2.0),
    "timm": lambda: timm.models.VisionTransformer(
        16, 4, num_classes=5, embed_dim=24, depth=2, num_heads=3, mlp_ratio=2
    ),
    "torchvision": lambda: torchvision.models.VisionTransformer(16, 4, 2, 3, 24, 48, num_classes=5),
    "transformers": lambda: transformers.ViTForImageClassification(
        transformers.ViTConfig(
            image_size=16,
            patch_size=4,
            hidden_size=24,
            num_hidden_layers=2,
            num_attention_heads=3,
            intermediate_size=48,
            num_labels=5,
            layer_norm_eps=1e-6,
        )
    ),
}
SEEDED = settings(derandomize=True, database=None, deadline=None)


@cache
def spelled(name):
    return side(SPELLINGS[name]())


def holding(model, state):
    """Through the bytes of a file."""
    return replace(model, weights=model.worker.call(Host.loaded, load(save(state)), "The file"))


def drawn_state(model, seed, dtype):
    weights = model.worker.call(Host.draw, seed)
    for name in model.trainable:
        weights[name].view(-1)[1] = -0.0  # which a sum with 0.0 would lose
    state = model.worker.call(Host.state_of, model.weights)
    return {
        key: weights[key].to(dtype if tensor.is_floating_point() else tensor.dtype) for key, tensor in state.items()
    }


@pytest.mark.full
@settings(SEEDED, max_examples=2)
@given(seed=st.integers(0, 2**16), dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]))
@pytest.mark.parametrize("name", SPELLINGS)
def test_every_pair_of_spellings_there_and_back(name, seed, dtype):
    state = drawn_state(spelled(name), seed, dtype)
    source = holding(spelled(name), state)
    for other in SPELLINGS.keys() - {name}:
        there = port(source, spelled(other))
        assert not there.differences
        back = port(holding(spelled(other), there.state), spelled(name))
        assert bits(back.state) == bits(state), other


@pytest.mark.full
def test_every_pair_of_spellings_computes_the_same():
    models = {name: SPELLINGS[name]().double().eval() for name in SPELLINGS}
    sources = {name: holding(spelled(name), drawn_state(spelled(name), 3, torch.float32)) for name in SPELLINGS}
    for first, second in permutations(SPELLINGS, 2):
        models[first].load_state_dict(drawn_state(spelled(first), 3, torch.float32), strict=True)
        models[second].load_state_dict(port(sources[first], spelled(second)).state, strict=True)
        expected, actual = (next(iter(tensors(models[name](images())).values())) for name in (first, second))
        assert error(actual, expected) < 1e-9, (first, second)


@pytest.mark.full
@settings(SEEDED, max_examples=10)
@given(recipes(), recipes())
def test_composed_spellings_there_and_back(first, second):
    shared = ("eps", "qkv_bias", "activation", "mlp_ratio", "norm_after_pooling", "positions")
    second = replace(second, **{name: getattr(first, name) for name in shared})
    if "none" in (first.class_token, second.class_token):
        second = replace(second, class_token=first.class_token)
    source, target, home = trained(compose(first)()), compose(second)(), compose(first)()
    ported(source, target)
    ported(target, home)
    assert bits(home.state_dict()) == bits(source.state_dict())


@pytest.mark.full
@pytest.mark.parametrize("name", VARIANTS)
def test_every_variant_converts_to_itself(name):
    options = VARIANTS[name]
    shape = (3, *options.get("image_size", (16, 16)))
    source, target = variant(**options), Variant(**options)
    result = port(side(source, "A", shape), side(target, "B", shape))
    assert verify(result, result.state) == (0, None, False)
    assert bits(result.state) == bits(source.state_dict())


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("swiglu_packed", "swiglu_split"),
        ("geglu_split", "geglu_packed"),
        ("rotary_interleaved", "rotary_halves"),
        ("relative_bias", "relative_bias_fused"),
    ],
)
def test_variants_that_differ_only_in_layout(first, second):
    source, target, home = variant(**VARIANTS[first]), Variant(**VARIANTS[second]), Variant(**VARIANTS[first])
    assert not ported(source, target).differences
    ported(target, home)
    assert bits(home.state_dict()) == bits(source.state_dict())
    assert error(target.double().eval()(images()), source.double()(images())) < 1e-9
