"""The trunk and the head apart, mean pooling, registers and other image sizes."""

import pytest
import timm
import torch

import vitspec
from vitspec import ShapeError


@pytest.mark.parametrize("pool", ["token", "mean"])
@pytest.mark.parametrize("registers", [0, 3])
def test_the_head_takes_the_class_token_or_the_mean_of_the_patches(tiny, scramble, images, pool, registers):
    model, images = scramble(tiny(pool=pool, num_registers=registers)), images.double()
    tokens = model.forward_features(images)
    assert tokens.shape == (5, 1 + registers + 6, 24)
    torch.testing.assert_close(tokens, model.stages(images)["encoded"])
    pooled = tokens[:, 0] if pool == "token" else tokens[:, -6:].mean(dim=1)
    assert torch.equal(model.forward_head(tokens, pre_logits=True), pooled)
    assert torch.equal(model.forward_head(tokens), model.head(pooled))
    assert torch.equal(model.forward_head(tokens), model(images))


def test_the_variants_conform_and_are_read_as_such(tiny):
    model = tiny(pool="mean", num_registers=2, dynamic_size=True)
    vitspec.assert_conforms(model, strict=True, examples=1)
    facts = vitspec.describe(model).architecture
    assert (facts["prefix_tokens"], facts["readouts.0.1.is"]) == (3, "mean of patches")


def with_timms_weights(theirs, **options):
    state = theirs.state_dict()
    state["patch_embed.proj.weight"] = state["patch_embed.proj.weight"].flatten(1)
    prefix = [state.pop(name)[0] for name in ("cls_token", "reg_token") if name in state]
    state |= {"token_embed.prefix": torch.cat(prefix), "token_embed.positions": state.pop("pos_embed")[0]}
    for name in [name for name in state if ".qkv." in name]:
        thirds = zip(("query", "key", "value"), state.pop(name).chunk(3), strict=True)
        state |= {name.replace("qkv", role): tensor for role, tensor in thirds}
    ours = vitspec.ViT(num_classes=5, embed_dim=24, depth=2, num_heads=3, dynamic_size=True, **options)
    ours.load_state_dict(state)
    return ours.eval()


@pytest.mark.parametrize(("own", "registers"), [((224, 224), 0), ((96, 160), 2)])
def test_other_sizes_give_what_timm_gives(scramble, own, registers):
    sizes = dict(img_size=own, num_classes=5, embed_dim=24, depth=2, num_heads=3, reg_tokens=registers)
    theirs = scramble(timm.models.VisionTransformer(dynamic_img_size=True, **sizes)).float()
    ours = with_timms_weights(theirs, image_size=own, num_registers=registers)
    for size in (own, (160, 256), (256, 160), (160, 96), (16, 16)):
        images = 0.05 * torch.randn(2, 3, *size)  # so that the positions weigh as much as the patches
        torch.testing.assert_close(ours.forward_features(images), theirs.forward_features(images), rtol=0, atol=2e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_positions_are_trained_at_another_size(tiny, dtype):
    model = tiny(dynamic_size=True).to(dtype)
    logits = model(torch.randn(2, 3, 12, 10).to(dtype))
    logits.square().sum().backward()
    assert logits.dtype == dtype and model.token_embed.positions.grad.any(dim=1).all()


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((2, 3, 8, 16), "a 8x16 image does not divide into 4x5 patches"),
        ((2, 3, 0, 15), "a 0x15 image does not divide into 4x5 patches"),
        ((2, 1, 12, 10), "has 1 on axis `channels`, expected 3"),
        ((3, 12, 10), "expected the axes"),
    ],
)
def test_a_dynamic_model_still_refuses_what_it_cannot_cut(tiny, shape, expected):
    with pytest.raises(ShapeError, match=expected):
        tiny(dynamic_size=True)(torch.zeros(shape))


def test_a_dynamic_model_compiles_for_several_sizes(tiny):
    model = tiny(depth=1, dynamic_size=True)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for images in (torch.randn(2, 3, 8, 15), torch.randn(2, 3, 12, 10), torch.randn(2, 3, 16, 20)):
        torch.testing.assert_close(compiled(images), model(images))


def test_a_recovered_reference_has_the_two_halves_too(tiny, scramble, images):
    model, images = scramble(tiny(pool="mean")), images.double()
    reference = vitspec.to_reference(model)
    tokens = reference.forward_features(images)
    torch.testing.assert_close(tokens, model.forward_features(images))
    torch.testing.assert_close(reference.forward_head(tokens), model(images))
