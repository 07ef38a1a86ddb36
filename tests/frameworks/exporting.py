import warnings

import timm
import torch

from vitspec.running.silence import silenced

SIZES = dict(img_size=8, patch_size=4, embed_dim=24, depth=2, num_heads=2, num_classes=5)


def small_timm(**options):
    torch.manual_seed(0)
    return timm.models.VisionTransformer(**SIZES | options)


def exported(model, path, dynamo=False, batch=None, images=None, **options):
    """With a dynamic batch, unless one is given."""
    images = torch.rand(batch or 2, 3, 8, 8) if images is None else images
    if batch is None:
        options |= {"dynamic_shapes": ({0: "batch"},)} if dynamo else {"dynamic_axes": {"x": {0: "batch"}}}
    with warnings.catch_warnings(), silenced():
        warnings.simplefilter("ignore")
        torch.onnx.export(model.eval(), (images,), path, input_names=["x"], dynamo=dynamo, verbose=False, **options)
    return str(path)
