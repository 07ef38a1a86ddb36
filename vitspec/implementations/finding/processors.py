"""Call those vision towers of transformers that take flattened patches and a grid, by way of their image processor."""

import sys
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any

from torch import Tensor, nn

from vitspec.compat import image_processor_names
from vitspec.implementations.access import Access, parameters_of

# The processor's name for each size, and the config's.
_SIZES = {
    "patch_size": "patch_size",
    "temporal_patch_size": "temporal_patch_size",
    "merge_size": "spatial_merge_size",
    "pooling_kernel_size": "pooling_kernel_size",
}
_AS_THEY_ARE = {"do_resize": False, "do_rescale": False, "do_normalize": False, "do_convert_rgb": False}


@dataclass(frozen=True)
class Processed:
    processor: Any

    def __call__(self, model: Any, images: Tensor, **arguments: Any) -> Any:
        sizes = {own: getattr(model.config, name) for own, name in _SIZES.items() if hasattr(model.config, name)}
        sizes = {name: size for name, size in sizes.items() if hasattr(self.processor, name)}
        patch = model.config.patch_size
        count = (images.shape[-2] // patch) * (images.shape[-1] // patch)
        sizes |= {"max_num_patches": count} if hasattr(self.processor, "max_num_patches") else {}
        cell = patch * _cell(model.config)
        if images.shape[-2] % cell or images.shape[-1] % cell:
            raise Unfit(f"the image processor gives only multiples of {cell} pixels")
        made = self.processor(images, return_tensors="pt", input_data_format="channels_first", **sizes, **_AS_THEY_ARE)
        # Without the padding. A grid has a row for each image, and no axis that is longer than the patches.
        inputs = {key: one[:, :count] if _is_padded(one, made["pixel_values"]) else one for key, one in made.items()}
        first, *others = parameters_of(model)
        required = (one.name for one in others if one.default is one.empty and one.name not in arguments)
        further = {name: inputs[max(inputs, key=lambda key: _shared_ending(key, name))] for name in required}
        output = model(**{first.name: inputs["pixel_values"]}, **further, **arguments)
        return {name: _by_image(one, len(images)) for name, one in _named(output).items()}

    def __str__(self) -> str:
        return type(self.processor).__name__


class Unfit(ValueError):
    """An image that the processor would have resized."""


def through_processor(model: nn.Module, access: Access) -> Access | None:
    """None unless it is a model of transformers that has patches, and whose family has a processor for tensors."""
    package, config = type(model).__module__.split("."), getattr(model, "config", None)
    if package[:2] != ["transformers", "models"] or not isinstance(getattr(config, "patch_size", None), int):
        return None
    transformers = sys.modules["transformers"]
    kind = getattr(transformers, image_processor_names(transformers).get(package[2]) or "", None)
    if kind is None or not access.lacking(model):
        return None
    return replace(access, function=Processed(kind()), cell=_cell(config), windows_in_pixels=True)


def _cell(config: Any) -> int:
    """The patches along a side that are merged into one token."""
    return getattr(config, "spatial_merge_size", None) or getattr(config, "pooling_kernel_size", None) or 1


def _is_padded(value: Any, pixels: Tensor) -> bool:
    return isinstance(value, Tensor) and pixels.ndim == 3 and value.shape[:2] == pixels.shape[:2]


def _shared_ending(first: str, second: str) -> int:
    return len(commonprefix([first[::-1], second[::-1]]))


def _named(output: Any) -> dict[str, Any]:
    return dict(output) if isinstance(output, dict) else {"output": output}


def _by_image(value: Any, count: int) -> Any:
    """These towers return the tokens of all the images in one row."""
    if isinstance(value, list | tuple):
        return [_by_image(one, count) for one in value]
    is_packed = isinstance(value, Tensor) and value.ndim == 2 and len(value) != count
    return value.unflatten(0, (count, -1)) if is_packed else value
