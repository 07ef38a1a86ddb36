"""The order of the axes in one sample: an image, a clip or a signal."""

from enum import Enum

InputShape = tuple[int, ...]  # of one sample, exactly as the model takes it


class InputLayout(Enum):
    IMAGE = "CHW"
    CLIP = "CTHW"
    FRAMES = "TCHW"
    SIGNAL = "CW"  # which counts as an image of one row

    @property
    def has_time(self) -> bool:
        return "T" in self.value

    def shape(self, channels: int, frames: int, image: tuple[int, int]) -> InputShape:
        """Put the lengths in this order. Those of axes that it lacks are left out."""
        lengths = {"C": channels, "T": frames, "H": image[0], "W": image[1]}
        return tuple(lengths[axis] for axis in self.value)

    def split(self, shape: InputShape) -> tuple[int, int | None, tuple[int, int]]:
        """Return the channels, the frames if there are any, and the image."""
        lengths = dict(zip(self.value, shape, strict=True))
        return lengths["C"], lengths.get("T"), (lengths.get("H", 1), lengths["W"])


def layouts_of(shape: InputShape) -> list[InputLayout]:
    """List the ways to read a shape, likeliest first: a clip has three channels or one, or else fewer than frames."""

    def unlikeliness(layout: InputLayout) -> tuple[bool, int]:
        channels, _, _ = layout.split(shape)
        return channels != 3, channels

    return sorted([layout for layout in InputLayout if len(layout.value) == len(shape)], key=unlikeliness)
