"""One small ViT behind the many constructors that public code gives it."""

from argparse import Namespace

import torch
from torch import nn


class Core(nn.Module):
    """Remembers the sizes that it was really built with, for the tests to compare with what was declared."""

    def __init__(self, image, patch, channels, width, depth, heads, hidden, classes, rate=0.0, /):
        super().__init__()
        height, breadth = (image, image) if isinstance(image, int) else image
        if height % patch or breadth % patch or width % heads:
            raise ValueError("sizes do not divide")
        self.truth = {"patch": (patch, patch), "width": width, "depth": depth, "heads": heads, "classes": classes}
        self.embed = nn.Linear(channels * patch**2, width)
        self.positions = nn.Parameter(torch.randn(1, (height // patch) * (breadth // patch), width))
        self.blocks = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(width, heads, hidden, rate, batch_first=True, norm_first=True)
                for _ in range(depth)
            )
        )
        self.head = nn.Linear(width, classes)

    def forward(self, images):
        patch = self.truth["patch"]
        tokens = self.embed(nn.functional.unfold(images, patch, stride=patch).mT)
        return self.head(self.blocks(tokens + self.positions).mean(1))


def patch_counts_a_side(in_c=3, num_classes=10, img_size=32, patch=8, num_layers=7, hidden=384, mlp_hidden=384, head=8):
    return Core(img_size, img_size // patch, in_c, hidden, num_layers, head, mlp_hidden, num_classes)


def patches_counted_in_all(image_size, num_patches, dim, depth, heads, num_classes):
    return Core(image_size, image_size // int(num_patches**0.5), 3, dim, depth, heads, 2 * dim, num_classes)


def count_without_image(
    embed_dim, hidden_dim, num_channels, num_heads, num_layers, num_classes, patch_size, num_patches
):
    image = patch_size * int(num_patches**0.5)
    return Core(image, patch_size, num_channels, embed_dim, num_layers, num_heads, hidden_dim, num_classes)


def redundant_sizes(img_size=28, patch_size=7, num_patches=16, patch_dim=49, channels=1, d_model=64, nhead=4, layers=4):
    assert num_patches == (img_size // patch_size) ** 2 and patch_dim == channels * patch_size**2
    return Core(img_size, patch_size, channels, d_model, layers, nhead, 32, 10)


def hidden_size_is_the_mlp(input_size, patch_size, dim, hidden_size, n_layers, n_heads, output_size):
    return Core(input_size, patch_size, 3, dim, n_layers, n_heads, hidden_size, output_size)


def hidden_size_and_hidden_dim(image_size, patch_size, hidden_size, hidden_dim, depth, heads):
    return Core(image_size, patch_size, 3, hidden_dim, depth, heads, hidden_size, 10)


def channels_last(input_shape, patch_size, projection_dim, transformer_layers, num_heads, dropout, device):
    height, width, channels = input_shape
    assert channels < 5 and device == "cpu"
    return Core((height, width), patch_size, channels, projection_dim, transformer_layers, num_heads, 32, 10, dropout)


def camel_case(imageHeight, imageWidth, patchSize, embedDim, numBlocks, numHeads, mlpRatio, numClasses):
    return Core((imageHeight, imageWidth), patchSize, 1, embedDim, numBlocks, numHeads, mlpRatio * embedDim, numClasses)


def needs_many_patches(image_size, patch_size, dim, depth, heads):
    assert (image_size // patch_size) ** 2 > 16
    return Core(image_size, patch_size, 3, dim, depth, heads, 32, 10)


def one_image_size(image_size=48, patch_size=16, dim=64, depth=4, heads=4):
    assert image_size == 48
    return Core(image_size, patch_size, 3, dim, depth, heads, 32, 10)


def hard_coded_patch(image_size=28, dim=64, depth=4, heads=4):
    return Core(image_size, 7, 1, dim, depth, heads, 32, 10)


def hard_coded_image(patch_size=4, dim=64, depth=4, heads=4):
    return Core(20, patch_size, 3, dim, depth, heads, 32, 10)


def hard_coded_heads(image_size=32, patch_size=4, dim=60, depth=4):
    return Core(image_size, patch_size, 3, dim, depth, 5, 32, 10)


def hard_coded_width(image_size=32, patch_size=4, heads=3, depth=4):
    return Core(image_size, patch_size, 3, 72, depth, heads, 32, 10)


def idle_guesses(image_size=32, patch_size=4, channels=3, num_classes=10, dim=64, depth=4, heads=4):
    return Core(image_size, patch_size, 3, dim, depth, heads, 32, 10)


def ignores_heads(image_size=32, patch_size=4, dim=64, depth=4, num_attention_heads=4):
    return Core(image_size, patch_size, 3, dim, depth, 1, 32, 10)


class Named(Core):
    def __init__(self, img_size=32, patch_size=4, embed_dim=64, depth=4, num_heads=4, num_classes=10, drop_rate=0.0):
        super().__init__(img_size, patch_size, 3, embed_dim, depth, num_heads, 32, num_classes, drop_rate)


class Inherits(Named):
    def __init__(self, label="", **kwargs):
        super().__init__(**kwargs)


class Swallows(Named):
    def __init__(self, img_size=32, patch_size=4, **kwargs):
        super().__init__(img_size, patch_size)


class Windowed(Named):
    def __init__(self, img_size=28, patch_size=4, embed_dim=64, depth=4, num_heads=4, group_side=7):
        super().__init__(img_size, patch_size, embed_dim, depth, num_heads)
        self.window = group_side

    def forward(self, images):
        self.positions.unflatten(1, (-1, self.window**2))
        return super().forward(images)


def preset(**kwargs):
    return Named(embed_dim=48, num_heads=3, **kwargs)


def reads_kwargs(**kwargs):
    return Core(kwargs.get("image_size", 32), 4, 3, kwargs.get("dim", 64), 2, kwargs.get("heads", 4), 32, 10)


def bare_args(args):
    assert args.qkv_bias and not getattr(args, "fancy", False)
    return Core(args.img_size, args.patch_size, args.n_channels, args.embed_dim, args.n_layers, args.n_heads, 32, 10)


def nested_keys(config):
    encoder = config.transformer
    depth, heads = encoder["num_layers"], encoder.get("num_heads", 12)
    patch = config.patches["size"]
    return Core(config["image_size"], patch, 3, config.hidden_size, depth, heads, encoder["mlp_dim"], 10)


def unpacks(model_kwargs, lr):
    return patches_counted_in_all(**model_kwargs)


def namespace_default(opt=Namespace(img_size=32, patch_size=4, dim=64, depth=4, heads=4, epochs=3)):  # noqa: B008
    return Core(opt.img_size, opt.patch_size, 3, opt.dim, opt.depth, opt.heads, 32, 10)


class _Attributes:
    resolution, patch_size, n_embd, n_layer, n_head = 32, 4, 64, 4, 4


def class_attributes(cfg: _Attributes):
    return Core(cfg.resolution, cfg.patch_size, 3, cfg.n_embd, cfg.n_layer, cfg.n_head, 32, 10)
