import pytest
import torch
from torch import nn

import vitspec
from vitspec import Attention, Block, ShapeError

PATHS = pytest.mark.parametrize("fused", [True, False])


@PATHS
@pytest.mark.parametrize("keys", [None, 7])
def test_each_query_attends_to_its_visible_keys_alone(scramble, fused, keys):
    layer, x = scramble(Attention(12, 3, fused=fused)), torch.randn(2, 5, 12).double()
    context = torch.randn(2, keys, 12).double() if keys else x
    mask = torch.rand(2, 5, context.shape[1]) < 0.6
    mask[..., 2] = True
    actual = layer(x, context if keys else None, mask=mask)
    for image in range(2):
        for query in range(5):
            alone = layer(x[None, None, image, query], context[None, image, mask[image, query]])
            torch.testing.assert_close(actual[image, query], alone[0, 0])


@PATHS
def test_a_mask_of_keys_holds_for_every_query(scramble, fused):
    # As many images as tokens, where a [B, keys] mask could be taken for [queries, keys].
    block, x = scramble(Block(12, 3)), torch.randn(4, 4, 12).double()
    block.attn.fused = fused
    actual = block(x, mask=torch.ones(4, 4).tril().bool())
    for image in range(4):
        torch.testing.assert_close(actual[image, : image + 1], block(x[None, image, : image + 1])[0])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_a_query_that_sees_nothing_gets_the_bias_and_finite_gradients(scramble, dtype):
    layer, x = scramble(Attention(12, 3)).to(dtype), torch.randn(2, 5, 12).to(dtype).requires_grad_()
    mask = torch.rand(2, 5, 5) < 0.7
    mask[0], mask[1, 3] = False, False
    runs = []
    for layer.fused in (True, False):
        output = layer(x, mask=mask)
        runs.append((output, *torch.autograd.grad(output.sin().sum(), [x, *layer.parameters()])))
        assert (output[0] == layer.proj.bias).all() and (output[1, 3] == layer.proj.bias).all()
        assert all(tensor.isfinite().all() for tensor in runs[-1])
    if dtype is torch.float64:
        torch.testing.assert_close(*runs, rtol=0, atol=1e-12)


def test_the_maps_are_zero_where_a_key_is_hidden():
    layer, mask, seen = Attention(12, 3, fused=False), torch.tensor([[True, False, True], [False] * 3]), []
    layer.maps.register_forward_hook(lambda _stage, _inputs, maps: seen.append(maps))
    layer(torch.randn(2, 3, 12), mask=mask)
    assert torch.equal(seen[0] > 0, mask[:, None, None].expand(2, 3, 3, 3))
    torch.testing.assert_close(seen[0][0].sum(dim=-1), torch.ones(3, 3))


@pytest.mark.parametrize("kind", [Attention, Block])
@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (torch.ones(2, 5), "has dtype torch.float32, expected the dtype bool"),
        (torch.ones(2, 1).bool(), "has 1 on axis `keys`, expected 5"),
        (torch.ones(1, 5).bool(), "has 1 on axis `batch`, expected 2"),
        (torch.ones(5, 5).bool(), "has 5 on axis `batch`, expected 2"),
        (torch.ones(2, 1, 5).bool(), "has 1 on axis `queries`, expected 5"),
        (torch.ones(5).bool(), "has shape [5], expected the axes [batch, keys] or [batch, queries, keys]"),
    ],
)
def test_a_mask_is_never_broadcast_or_converted(kind, mask, expected):
    with pytest.raises(ShapeError) as caught:
        kind(12, 3)(torch.randn(2, 5, 12), mask=mask)
    assert f"`mask` {expected}" in str(caught.value)


@PATHS
def test_a_masked_block_compiles_to_one_graph(fused):
    block, x, mask = Block(12, 3), torch.randn(2, 5, 12), torch.rand(2, 5) < 0.5
    block.attn.fused = fused
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(block, fullgraph=True, backend="eager")(x, mask), block(x, mask))


class Padded(vitspec.ViT):
    hidden = 2

    def forward_features(self, images):
        x = self.token_embed(self.patch_embed(images))
        count = x.shape[1]
        x, mask = nn.functional.pad(x, (0, 0, 0, 2)), torch.arange(count + 2) < count + 2 - self.hidden
        for block in self.blocks:
            x = block(x, mask=mask.expand(len(x), -1))
        return self.norm(x[:, :count])


@PATHS
def test_the_suite_reads_a_model_that_masks_its_padding(fused):
    model = Padded(image_size=8, patch_size=4, num_classes=5, embed_dim=12, depth=2, num_heads=3)
    for block in model.blocks:
        block.attn.fused = fused
    vitspec.assert_conforms(model, examples=1)
    model.hidden = 1
    with pytest.raises(AssertionError, match="FAIL"):
        vitspec.assert_conforms(model, examples=1)
