"""`WindowAttention` and `PatchMerging`, against torchvision's and against what they promise."""

import pytest
import torch
from torchvision.models import swin_transformer

from vitspec import PatchMerging, ShapeError, WindowAttention


def reach(layer, x, row, column):
    """Which places of the map the output at one place depends on."""
    x = x.clone().requires_grad_()
    layer(x)[0, row, column].sum().backward()
    return x.grad[0].abs().sum(-1) > 0


@pytest.mark.parametrize("shift", [(0, 0), (1, 2)])
def test_window_attention_is_torchvisions(shift, scramble):
    theirs = scramble(swin_transformer.ShiftedWindowAttention(12, [3, 4], list(shift), num_heads=2))
    ours = WindowAttention(12, 2, (3, 4), shift).double()
    state = {name: tensor for name, tensor in theirs.state_dict().items() if name.startswith(("qkv", "proj"))}
    ours.load_state_dict(state | {"offset_bias": theirs.relative_position_bias_table.T})
    x = torch.randn(5, 6, 12, 12, dtype=torch.float64)
    torch.testing.assert_close(ours(x), theirs(x), rtol=0, atol=1e-12)


def test_after_a_shift_opposite_edges_stay_apart(scramble):
    layer, x = scramble(WindowAttention(8, 2, 4, shift=2)), torch.randn(1, 8, 8, 8, dtype=torch.float64)
    assert reach(layer, x, 0, 0).nonzero().tolist() == [[0, 0], [0, 1], [1, 0], [1, 1]]
    assert reach(layer, x, 3, 3)[2:6, 2:6].all() and reach(layer, x, 3, 3).sum() == 16


def test_padding_has_no_effect(scramble):
    """The last window of a 4x4 grid holds one token, which can only take its own value."""
    layer, x = scramble(WindowAttention(8, 2, 3)), torch.randn(2, 4, 4, 8, dtype=torch.float64)
    torch.testing.assert_close(layer(x)[:, 3, 3], layer.proj(layer.qkv(x[:, 3, 3])[:, 16:]))


@pytest.mark.parametrize("grid", [(4, 6), (5, 3)])
def test_patch_merging_is_torchvisions_with_its_four_tokens_row_by_row(grid, scramble):
    theirs, ours = scramble(swin_transformer.PatchMerging(7)), PatchMerging(7, norm_eps=1e-5).double()
    order = torch.arange(28).view(4, 7)[[0, 2, 1, 3]].flatten()
    ours.load_state_dict({name: tensor[..., order] for name, tensor in theirs.state_dict().items()})
    x = torch.randn(2, *grid, 7, dtype=torch.float64)
    torch.testing.assert_close(ours(x), theirs(x), rtol=0, atol=1e-12)


@pytest.mark.parametrize("layer", [WindowAttention(8, 2, 2), PatchMerging(8)])
def test_a_map_with_its_channels_first_is_refused(layer):
    with pytest.raises(ShapeError, match="6 on axis `width`, expected 8"):
        layer(torch.randn(1, 8, 4, 6))


@pytest.mark.parametrize(("arguments", "message"), [((8, 3), "does not divide"), ((8, 2, 4, 4), "shift")])
def test_sizes_that_do_not_suit_each_other_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        WindowAttention(*arguments)
