"""The HTML report's plots, each as a data URI so that the page stays one file."""

import base64
import io
import math
from collections.abc import Sequence

import numpy as np
from matplotlib import style
from matplotlib.colors import ListedColormap, Normalize, hsv_to_rgb
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from vitspec.results import AttentionMaps, StageReport, WindowView
from vitspec.tolerances import TOLERANCE

_FLOOR = 1e-17  # below float64's rounding; an exact match is drawn here, since a log scale has no zero
_MOST_LABELS = 24  # stage names along an axis
_MOST_NUMBERS = 64  # token numbers on an image
_MOST_WINDOWS, _PANELS_IN_A_ROW = 24, 6
_GOOD, _BAD, _QUIET = "#1a7f37", "#cf222e", "#8c959f"

# From "default", so that a user's matplotlibrc (LaTeX text, say) has no part in it.
_styled = style.context(["default", {"font.size": 9, "axes.spines.top": False, "axes.spines.right": False}])


@_styled
def error_by_stage(stages: Sequence[StageReport], diverges: str | None) -> str:
    """Plot each stage's error on a log scale, and mark the first stage that leaves the reference."""
    names = [stage.name for stage in stages if stage.error is not None]
    measured = np.array([stage.error for stage in stages if stage.error is not None], dtype=float)
    ceiling = float(np.clip(measured[np.isfinite(measured)].max(initial=1.0), 1.0, 1e30))
    errors = np.nan_to_num(measured, nan=ceiling).clip(_FLOOR, ceiling)

    figure = Figure(figsize=(6.6, 3.3), layout="constrained")
    axes = figure.subplots()
    axes.set(yscale="log", ylim=(_FLOOR / 5, ceiling * 300), ylabel="relative error", xlim=(-0.5, len(names) - 0.5))
    axes.axhline(TOLERANCE, color=_QUIET, linestyle="--", linewidth=1)
    axes.text(len(names) - 0.5, TOLERANCE * 2, "tolerance", color=_QUIET, ha="right")
    axes.plot(errors, color=_QUIET, linewidth=1)
    axes.scatter(range(len(names)), errors, c=np.where(errors > TOLERANCE, _BAD, _GOOD), s=22, zorder=3)
    if diverges in names:
        first = names.index(diverges)
        axes.axvline(first, color=_BAD, linewidth=1, alpha=0.5)
        side = "left" if first < len(names) / 2 else "right"
        axes.text(first, ceiling * 30, f" first divergence: {diverges} ", color=_BAD, ha=side)
    step = math.ceil(len(names) / _MOST_LABELS)
    axes.set_xticks(range(0, len(names), step), names[::step], rotation=35, ha="right", rotation_mode="anchor")
    return _data_uri(figure)


@_styled
def pixels_by_token(pixel_tokens: Sequence[Sequence[int]]) -> str:
    """Draw the image with each pixel in the colour of the token that reads it."""
    tokens = np.array(pixel_tokens)
    # Steps of the golden ratio keep the hues of neighbouring tokens apart, along a row and down a column.
    colours = hsv_to_rgb(np.stack([tokens * 0.618 % 1, 0.3 + tokens % 3 * 0.1, np.full(tokens.shape, 0.95)], axis=-1))
    colours[tokens < 0] = 0.15

    figure = Figure(figsize=(3.5, 3.3), layout="constrained")
    axes = figure.subplots()
    axes.imshow(colours, interpolation="nearest")
    axes.set(xlabel="column", ylabel="row")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5, integer=True))
    if tokens.max() < _MOST_NUMBERS:
        for token in np.unique(tokens[tokens >= 0]):
            pixels = np.argwhere(tokens == token)
            centre = pixels.mean(axis=0)
            row, column = centre if tokens[tuple(centre.astype(int))] == token else pixels[0]
            axes.text(column, row, str(token), ha="center", va="center", fontsize=8)
    return _data_uri(figure)


@_styled
def attention_side_by_side(maps: AttentionMaps) -> str:
    """Draw one head's weights in the model and in the reference, and their difference."""
    model, reference = np.array(maps.model), np.array(maps.reference)
    both = np.concatenate([model.ravel(), reference.ravel()])
    # One scale for both, and not from zero: random weights give nearly flat maps.
    shared = Normalize()
    shared.autoscale(np.ma.masked_invalid(both))
    panels = [("model", model, "viridis", shared), ("reference", reference, "viridis", shared)]
    if model.shape == reference.shape:
        panels.append(("|difference|", np.abs(model - reference), "Reds", Normalize(vmin=0)))

    figure = Figure(figsize=(10.2, 2.9), layout="constrained")
    for axes, (title, weights, colours, scale) in zip(figure.subplots(1, len(panels)), panels, strict=True):
        figure.colorbar(axes.imshow(weights, cmap=colours, norm=scale, interpolation="nearest"), ax=axes)
        axes.set(title=title, xlabel="key", ylabel="query")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(5, integer=True))
    return _data_uri(figure)


@_styled
def windows_by_block(views: Sequence[WindowView]) -> str:
    """Draw what one patch can attend to in each block, and beside a wrong window the one that was expected."""
    panels = []
    for view in views[:_MOST_WINDOWS]:
        if view.model == view.expected:
            panels.append((view.name, view.model, view.query, _GOOD))
        else:
            panels.append((view.name, view.model, view.query, _BAD))
            panels.append(("expected", view.expected, view.query, _QUIET))
    columns = min(len(panels), _PANELS_IN_A_ROW)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(1.7 * columns, 1.8 * rows), layout="constrained")
    for number, (title, seen, (row, column), colour) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, number)
        shades = ListedColormap(["#eaeef2", colour])
        axes.pcolormesh(np.array(seen), cmap=shades, vmin=0, vmax=1, edgecolors="white", linewidth=0.4)
        axes.plot(column + 0.5, row + 0.5, "o", color="black", markersize=4)
        axes.set(title=title, aspect="equal", ylim=(len(seen), 0))
        axes.set_axis_off()
    return _data_uri(figure)


def _data_uri(figure: Figure) -> str:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=160, metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
