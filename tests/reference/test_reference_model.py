import copy
import math
import pickle

import pytest
import torch
import torch.nn.functional as F

from vitspec import Attention, Block, Mlp, ShapeError, ViT


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


def test_the_default_is_vit_b_16():
    with torch.device("meta"):
        model = ViT()
        assert count(model) == 86_567_656
        assert model(torch.empty(2, 3, 224, 224)).shape == (2, 1000)


@pytest.mark.parametrize(
    ("name", "parameters", "heads", "depth"),
    [
        ("Ti", 5_717_416, 3, 12),
        ("S", 22_050_664, 6, 12),
        ("B", 86_567_656, 12, 12),
        ("L", 304_326_632, 16, 24),
        ("H", 632_045_800, 16, 32),
    ],
)
def test_presets_have_the_published_sizes(name, parameters, heads, depth):
    with torch.device("meta"):
        model = ViT.preset(name)
    assert count(model) == parameters
    assert [block.attn.num_heads for block in model.blocks] == [heads] * depth


def test_a_preset_takes_overrides():
    model = ViT.preset("Ti", image_size=32, depth=1, num_classes=0)
    assert len(model.blocks) == 1
    assert model(torch.randn(2, 3, 32, 32)).shape == (2, 192)


@pytest.mark.parametrize(
    ("options", "head"),
    [
        ({}, {"head.weight": (11, 24), "head.bias": (11,)}),
        ({"num_classes": 0}, {}),
        ({"num_classes": 0, "representation_size": 13}, {}),
        (
            {"representation_size": 13},
            {"head.fc1.weight": (13, 24), "head.fc1.bias": (13,), "head.fc2.weight": (11, 13), "head.fc2.bias": (11,)},
        ),
    ],
    ids=["linear", "absent", "absent-despite-hidden-layer", "pre-training"],
)
def test_the_state_dict_is_a_stored_format(tiny, options, head):
    """Saved checkpoints hold these names and shapes, so changing one breaks them."""
    assert {name: tensor.shape for name, tensor in tiny(depth=1, **options).state_dict().items()} == head | {
        "patch_embed.proj.weight": (24, 60),
        "patch_embed.proj.bias": (24,),
        "token_embed.prefix": (1, 24),
        "token_embed.positions": (7, 24),
        "blocks.0.norm1.weight": (24,),
        "blocks.0.norm1.bias": (24,),
        "blocks.0.attn.query.weight": (24, 24),
        "blocks.0.attn.query.bias": (24,),
        "blocks.0.attn.key.weight": (24, 24),
        "blocks.0.attn.key.bias": (24,),
        "blocks.0.attn.value.weight": (24, 24),
        "blocks.0.attn.value.bias": (24,),
        "blocks.0.attn.proj.weight": (24, 24),
        "blocks.0.attn.proj.bias": (24,),
        "blocks.0.norm2.weight": (24,),
        "blocks.0.norm2.bias": (24,),
        "blocks.0.mlp.fc1.weight": (96, 24),
        "blocks.0.mlp.fc1.bias": (96,),
        "blocks.0.mlp.fc2.weight": (24, 96),
        "blocks.0.mlp.fc2.bias": (24,),
        "norm.weight": (24,),
        "norm.bias": (24,),
    }


def test_qkv_bias_removes_only_those_three_biases(tiny):
    removed = tiny(depth=1).state_dict().keys() - tiny(depth=1, qkv_bias=False).state_dict().keys()
    assert removed == {f"blocks.0.attn.{role}.bias" for role in ("query", "key", "value")}


def test_dropout_comes_after_the_positions_are_added(tiny, images):
    model = tiny(drop=0.5)
    clean, dropped = model.eval().stages(images)["tokens"], model.train().stages(images)["tokens"]
    kept = dropped != 0
    assert kept.float().mean() == pytest.approx(0.5, abs=0.1)
    torch.testing.assert_close(dropped[kept], 2 * clean[kept])


def test_stochastic_depth_rises_linearly_with_depth(tiny):
    rates = [getattr(block.drop_path, "drop_prob", 0) for block in tiny(depth=4, drop_path=0.3).blocks]
    assert rates == pytest.approx([0, 0.1, 0.2, 0.3])


@pytest.mark.parametrize("representation_size", [None, 64])
def test_it_starts_near_chance_and_learns_a_small_batch(tiny, representation_size):
    model = tiny(representation_size=representation_size)
    images, labels = torch.randn(22, 3, 8, 15), torch.arange(22) % 11
    assert F.cross_entropy(model(images), labels).item() == pytest.approx(math.log(11), abs=0.1)
    optimiser = torch.optim.Adam(model.parameters(), lr=5e-3)
    for _ in range(150):
        optimiser.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimiser.step()
    assert torch.equal(model(images).argmax(dim=-1), labels)


def test_the_first_step_reaches_every_parameter(tiny, images):
    model = tiny()
    F.cross_entropy(model(images), torch.arange(5)).backward()
    # A key bias shifts all of a query's logits alike, which softmax ignores.
    idle = [name for name, one in model.named_parameters() if not name.endswith("key.bias") and not one.grad.any()]
    assert idle == []


def test_stages_have_stable_names_and_shapes(tiny, images):
    assert [(name, tensor.shape) for name, tensor in tiny(depth=1).stages(images).items()] == [
        ("patches", (5, 6, 24)),
        ("tokens", (5, 7, 24)),
        ("blocks.0.attn.maps", (5, 4, 7, 7)),
        ("blocks.0.attended", (5, 7, 24)),
        ("blocks.0.output", (5, 7, 24)),
        ("encoded", (5, 7, 24)),
        ("pooled", (5, 24)),
        ("output", (5, 11)),
    ]


def test_stages_are_part_of_the_autograd_graph(tiny, images):
    stages = tiny().stages(images)
    (gradient,) = torch.autograd.grad(stages["output"].square().sum(), stages["blocks.0.attn.maps"])
    assert gradient.any()


def test_watching_leaves_the_model_as_it_was_even_after_an_error(tiny, images):
    model = tiny()
    model.blocks[1].attn.fused = False
    with pytest.raises(ShapeError), model.watch() as seen:
        model(images[0])
    model(images)
    assert seen == {}
    assert [block.attn.fused for block in model.blocks] == [True, False]


def test_an_empty_batch_gives_an_empty_result(tiny, images):
    assert tiny()(images[:0]).shape == (0, 11)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_it_can_be_copied(tiny, images, clone):
    model = tiny()
    assert torch.equal(clone(model)(images), model(images))


@pytest.mark.parametrize("fused", [True, False])
def test_it_compiles_to_one_graph(tiny, scramble, images, fused):
    model, images = scramble(tiny(depth=1)), images.double()
    model.blocks[0].attn.fused = fused
    torch.compiler.reset()
    actual, expected = torch.compile(model, fullgraph=True, backend="aot_eager")(images), model(images)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), model.parameters()) for y in (actual, expected)))


def test_it_compiles_for_training_at_any_batch_size(tiny, images):
    torch.compiler.reset()
    model = tiny(drop=0.1, attn_drop=0.1, drop_path=0.1)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for batch in (images, images[:3]):
        torch.manual_seed(1)
        actual = compiled(batch)
        torch.manual_seed(1)
        torch.testing.assert_close(actual, model(batch))


def test_layers_do_not_use_up_each_others_recompilations():
    torch.compiler.reset()
    x = torch.randn(2, 5, 8)
    limit = "recompile_limit" if hasattr(torch._dynamo.config, "recompile_limit") else "cache_size_limit"
    with torch._dynamo.config.patch({limit: 2}):
        for layer in (Attention(8, 2), Mlp(8), Block(8, 2)):
            torch.testing.assert_close(torch.compile(layer, fullgraph=True, backend="eager")(x), layer(x))


@pytest.mark.parametrize("strict", [False, True])
def test_it_exports_with_a_dynamic_batch(tiny, scramble, images, strict):
    model, images = scramble(tiny(depth=1)), images.double()
    batch = {"images": {0: torch.export.Dim("batch", max=1024)}}  # torch 2.5 cannot index an unbounded axis
    program = torch.export.export(model, (images,), dynamic_shapes=batch, strict=strict)
    torch.testing.assert_close(program.module()(images[:3]), model(images[:3]))
