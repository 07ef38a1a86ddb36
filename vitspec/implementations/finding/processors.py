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


class Unfit(ValueError):
    """An image that the processor would have resized."""


@dataclass(frozen=True)
class Processed:
    """Calls a tower on images, which its processor only cuts into patches: it neither resizes nor normalises them."""

    processor: Any

    def __call__(self, model: Any, images: Tensor, **arguments: Any) -> Any:
        inputs = self._patches_and_grid(model.config, images)
        first, *others = parameters_of(model)
        further = {}
        for parameter in others:
            if parameter.default is parameter.empty and parameter.name not in arguments:
                further[parameter.name] = inputs[_key_that_ends_alike(inputs, parameter.name)]
        output = model(**{first.name: inputs["pixel_values"]}, **further, **arguments)
        if not isinstance(output, dict):
            output = {"output": output}
        return {name: _by_image(value, len(images)) for name, value in output.items()}

    def _patches_and_grid(self, config: Any, images: Tensor) -> dict[str, Any]:
        """Return what the processor makes of the images at the config's sizes, without its padding."""
        height, width = images.shape[-2:]
        patch_count = (height // config.patch_size) * (width // config.patch_size)
        sizes = {}
        for processors_name, configs_name in _SIZES.items():
            if hasattr(config, configs_name) and hasattr(self.processor, processors_name):
                sizes[processors_name] = getattr(config, configs_name)
        if hasattr(self.processor, "max_num_patches"):
            sizes["max_num_patches"] = patch_count
        cell = config.patch_size * _patches_per_cell(config)
        if height % cell or width % cell:
            raise Unfit(f"the image processor gives only multiples of {cell} pixels")
        made = self.processor(images, return_tensors="pt", input_data_format="channels_first", **sizes, **_AS_THEY_ARE)
        inputs = dict(made.items())
        for key, value in made.items():
            # A grid has a row for each image, and no axis that is longer than the patches.
            if _is_padded(value, made["pixel_values"]):
                inputs[key] = value[:, :patch_count]
        return inputs

    def __str__(self) -> str:
        return type(self.processor).__name__


def through_processor(model: nn.Module, access: Access) -> Access | None:
    """Return a way to call the model through its image processor.

    There is one only for a model of transformers that has patches, and whose family has a processor for tensors.
    """
    package = type(model).__module__.split(".")
    config = getattr(model, "config", None)
    if package[:2] != ["transformers", "models"] or not isinstance(getattr(config, "patch_size", None), int):
        return None
    transformers = sys.modules["transformers"]
    name = image_processor_names(transformers).get(package[2])
    processor_class = getattr(transformers, name or "", None)
    if processor_class is None or not access.lacking(model):
        return None
    function = Processed(processor_class())
    return replace(access, function=function, cell=_patches_per_cell(config), windows_in_pixels=True)


def _patches_per_cell(config: Any) -> int:
    """Return how many patches along a side are merged into one token."""
    return getattr(config, "spatial_merge_size", None) or getattr(config, "pooling_kernel_size", None) or 1


def _is_padded(value: Any, pixels: Tensor) -> bool:
    return isinstance(value, Tensor) and pixels.ndim == 3 and value.shape[:2] == pixels.shape[:2]


def _key_that_ends_alike(inputs: dict[str, Any], name: str) -> str:
    """Return the processor's key for an argument of the tower: `image_grid_thw` for `grid_thw`."""
    return max(inputs, key=lambda key: len(commonprefix([key[::-1], name[::-1]])))


def _by_image(value: Any, image_count: int) -> Any:
    """Give an output a batch axis. These towers return the tokens of all the images in one row."""
    if isinstance(value, list | tuple):
        return [_by_image(item, image_count) for item in value]
    if isinstance(value, Tensor) and value.ndim == 2 and len(value) != image_count:
        return value.unflatten(0, (image_count, -1))
    return value
