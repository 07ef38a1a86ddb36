"""Every part of the families goes through `convert`, `to_reference` and the lock."""

import importlib
from dataclasses import replace
from functools import cache, partial

import pytest
import timm
import torch
import torchvision
from port_helpers import bits, error, images, ported, trained

import vitspec
from tests.models.families.edits import MODELS
from vitspec.config.settings import Settings
from vitspec.implementations.loading import load
from vitspec.judging.run import SuiteRun
from vitspec.porting.comparison import compare_sides
from vitspec.tracing.outputs import tensors


@cache
def family(name):
    """The model's class, and the shape of one input at its defaults."""
    kind = importlib.import_module(f"tests.models.families.{name}").Net
    return kind, load(kind, Settings()).own().input_shape


@pytest.mark.full
@pytest.mark.parametrize("name", MODELS)
def test_weights_arrive_bit_for_bit_and_a_slip_among_roundings_is_named(name):
    kind, shape = family(name)
    source, target = trained(kind(), 1), trained(kind(), 2)
    pair = ported(source, target, shape).pair
    assert bits(target.state_dict()) == bits(source.state_dict())

    key = next(pair.a.names(role)[0] for role in reversed(list(pair.a.roles)) if role.endswith("mlp.fc2.weight"))
    rounded = {name: one.nextafter(one + 1) for name, one in pair.a.weights.items() if name in pair.a.trainable}
    slipped = replace(pair.b, weights=pair.a.weights | rounded | {key: pair.a.weights[key].flip(0)})
    assert [one.in_b for one in compare_sides(pair.a, slipped, True).mismatches] == [(key,)]


@pytest.mark.parametrize("name", [name for name in MODELS if name != "autoencoder"])  # whose mask is drawn anew
def test_the_reference_computes_what_the_model_does(name):
    kind, shape = family(name)
    model = trained(kind()).double()
    reference = vitspec.to_reference(model, input_shape=shape)
    assert error(reference(images(shape)), next(iter(tensors(model(images(shape))).values()))) < 1e-6

    tokens = reference.forward_features(images(shape))
    if name == "dense":  # whose head has long skips
        with pytest.raises(ValueError, match="also reads earlier stages"):
            reference.forward_head(tokens)
    else:
        assert torch.equal(reference.forward_head(tokens), reference(images(shape)))


@pytest.mark.full
@pytest.mark.parametrize("name", ["shifted", "dense", "autoencoder"])
def test_a_model_passes_its_own_lock_and_no_other(name):
    kind, _ = family(name)
    locked = Settings(locked=SuiteRun(kind, Settings()).fingerprint())
    assert SuiteRun(kind, locked).check("structure.locked").status == "passed"
    assert SuiteRun(family("pooled")[0], locked).check("structure.locked").status == "failed"


@pytest.mark.full
def test_swin_goes_from_timm_to_torchvision_and_back():
    sizes, shape = dict(embed_dim=8, depths=[2, 2], num_heads=[2, 4], num_classes=5), (3, 16, 24)
    in_timm = partial(timm.models.SwinTransformer, shape[1:], 2, window_size=2, **sizes)
    source, back = trained(in_timm(), 1), trained(in_timm(), 2)
    between = trained(torchvision.models.SwinTransformer([2, 2], window_size=[2, 2], **sizes), 3)
    ported(source, between, shape)
    ported(between, back, shape)
    assert bits(back.state_dict()) == bits(source.state_dict())
    assert error(between(images(shape, torch.float32)), source(images(shape, torch.float32))) < 1e-5
