"""Signatures of what a model computes on a checkpoint that is made up from the names of its tensors.

A real checkpoint gives each name its values, and so does this one. An edit that changes what the one computes
therefore changes what the other does. The numbers come from NumPy's frozen generator, so that no release of torch and
no processor gives others. A signature is a digest of the names and shapes that it depends on, and then some numbers.
"""

import hashlib
import math
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from vitspec.checkpoints.loading import saved_names
from vitspec.measuring.case import ModelCase, per_image_outputs
from vitspec.measuring.conditions import every_condition
from vitspec.measuring.listings import Listings, listings
from vitspec.measuring.parameters import first_uses, inputs_of_nodes
from vitspec.measuring.proofs import Proof
from vitspec.measuring.resolution import crash_at
from vitspec.outcome import Crash, Unverified
from vitspec.recovery.measurements import Tiles
from vitspec.recovery.part import Part
from vitspec.recovery.program import has_float32_constants
from vitspec.results import size_in_words
from vitspec.tolerances import TOLERANCE
from vitspec.tracing.drawn_weights import LEAST_OVERLAPPING, DrawnWeights, Window
from vitspec.tracing.graph import Node, Value, ancestors
from vitspec.tracing.replay import replay

OUTPUT, MAIN, IMAGE, ROUTE, PART = "output.", "output", "image.", "route.", "part."  # how the keys begin
# The decimals that hold between machines. The last is not compared.
_DIGITS, _DIGITS_IN_FLOAT32, _DIGITS_AT_EXTREMES = 9, 6, 3
# Factors on a core's input and on its vectors. Small numbers show an eps, and large ones a clamp.
_EXTREMES = ((1e-3, 1e-2), (1.0, 6.0), (1.0, 200.0))
_NUDGE = 1e-7  # what a constant in float32 may differ by
_UNSTEADY = "-"  # in place of a number that rounding alone would change
_POOL_STARTS = 2**20


@dataclass(frozen=True)
class Signature:
    tensors: str  # a digest of the names and shapes of those that it was made with
    numbers: tuple[str, ...]

    @classmethod
    def parse(cls, text: object) -> "Signature":
        tensors, *numbers = str(text).split() or [""]
        return cls(tensors, tuple(numbers))

    def __str__(self) -> str:
        return " ".join([self.tensors, *self.numbers])

    def differs_from(self, other: "Signature") -> bool:
        """Compare the numbers that both have, to all but the last decimal of the shorter."""
        for ours, theirs in zip(self.numbers, other.numbers, strict=False):
            if _UNSTEADY in (ours, theirs):
                continue
            decimals = min(len(number.partition(".")[2]) for number in (ours, theirs))
            try:
                if not abs(float(ours) - float(theirs)) <= 10 ** (1 - decimals):
                    return True
            except ValueError:  # the lock was edited by hand
                return True
        return False


def projected(numbers: Tensor) -> float:
    """Project the numbers on one fixed direction that has no period, so that any change or shuffle shows."""
    signs = (torch.arange(len(numbers), dtype=torch.float64) ** 2).sin()
    return float(numbers @ signs / signs.norm())


def condensed(result: Tensor) -> float:
    """Make one number of a result, which moves about as far as the result does in proportion to its size."""
    flat = result.double().nan_to_num(0, 0, 0).flatten()
    size = float(flat.square().mean().sqrt()) or 1
    return projected(flat) / size + math.log(size)


@torch.no_grad()
def signatures(model: ModelCase, is_long: bool = False) -> dict[str, Signature]:
    """Sign the outputs, the main one on other images and on each route that differs, and each part.

    With `is_long`, a constant in float32 costs one more decimal, since an angle's rounding grows with its position.
    """
    signer = replace(_Signer.of(model), float32_digits=_DIGITS_IN_FLOAT32 - is_long)
    found = {} if model.draws else {**signer.outputs(), **signer.other_images(), **signer.routes()}
    for part in model.recovery.parts:
        signature = signer.part(part)
        if signature:
            found[f"{PART}{part.name}"] = signature
    return found


@dataclass(frozen=True)
class _Signer:
    model: ModelCase
    drawn: frozenset[str]  # the tensors that the checkpoint brings. The others are as the constructor makes them
    weights: DrawnWeights
    float32_digits: int = _DIGITS_IN_FLOAT32

    @classmethod
    def of(cls, model: ModelCase) -> "_Signer":
        """Draw all that a checkpoint holds. Leave the buffers alone in a model that does not run on others."""
        contents = model.contents
        trainable = frozenset(contents.trainable)
        floats = {name for name in saved_names(contents) if contents.tensors[name].is_floating_point()}
        if floats - trainable and not model.built.traits:
            signer = cls(model, trainable | floats, _by_name(model, trainable | floats))
            with suppress(Crash):
                if signer._run(model.built.input_shape)[model.main].isfinite().all():
                    return signer
        return cls(model, trainable, _by_name(model, trainable))

    def outputs(self) -> dict[str, Signature]:
        outputs, found = self._run(self.model.built.input_shape), {}
        for name in per_image_outputs(self.model.trace):
            key = MAIN if name == self.model.main else f"{OUTPUT}{name}"
            if name in outputs:
                found[key] = self._signed(self.model.scope.nodes, outputs[name])
        return found

    def other_images(self) -> dict[str, Signature]:
        """Sign a larger image and a smaller one, if the model takes them. Each shows another side of a resampling."""
        model, tiles, found = self.model, self.model.recovery.measured(Tiles), {}
        if not tiles or len(tiles[0].grid) != 2 or len(model.built.input_shape) != 3:
            return {}
        (rows, columns), patch = tiles[0].grid, tiles[0].size
        larger = [(rows + 2, columns + 1), (rows + 2, columns + 2), (2 * rows, 2 * columns)]
        smaller = [(max(rows - 1, 1), max(columns - 1, 1)), (max(rows // 2, 1), max(columns // 2, 1))]
        for grids in (larger, smaller):
            grid = next((grid for grid in grids if crash_at(model, patch, grid) is None), None)
            if grid:
                size = grid[0] * patch[0], grid[1] * patch[1]
                output = self._run((model.built.input_shape[0], *size))[model.main]
                # A table for another size may be made in float32, though none is for the model's own.
                found[f"{IMAGE}{size_in_words(size)}"] = self._signed(model.scope.nodes, output, self.float32_digits)
        return found

    def routes(self) -> dict[str, Signature]:
        """Sign how far each route in eval mode is from the first, if it is another function. Mostly none is."""
        model, found, seen = self.model, {}, set()
        listed = model.study(listings)
        by_name = Listings(replace(model, fixed_weights=self.weights), model)
        for condition in every_condition("cpu"):
            if condition.train or condition.is_single or model.built.traits:
                continue
            with suppress(Crash, Unverified), torch.enable_grad():  # it has no route, as equivalence.paths tells
                proof = listed.proof(condition)
                if listed.route(condition) not in seen and isinstance(proof, Proof) and proof.error > TOLERANCE:
                    seen.add(listed.route(condition))
                    again = by_name.proof(condition)
                    size = math.log(again.error) if isinstance(again, Proof) and 0 < again.error < math.inf else 0.0
                    signature = Signature(self._digest(model.scope.nodes), (f"{size:.{_DIGITS_AT_EXTREMES}f}",))
                    found[f"{ROUTE}{condition}"] = signature
        return found

    def part(self, part: Part) -> Signature | None:
        """Sign what a part makes of noise, or what it adds to it. A core is also signed on extreme numbers."""
        if not part.nodes or any(node.output.random for node in part.nodes):
            return None
        constants = [value for value in inputs_of_nodes(part.nodes) if not value.varying]
        nodes = [*ancestors(constants), *part.nodes]
        try:
            signature = self._signed(nodes, self._result(part, nodes))
            further = [self._at_extreme(part, nodes, *factors) for factors in _EXTREMES if part.unknown]
        except (RuntimeError, IndexError):  # torch's own, where a shape depends on the numbers. The outputs still tell
            return None
        return replace(signature, numbers=(*signature.numbers, *further))

    def _at_extreme(self, part: Part, nodes: Sequence[Node], on_input: float, on_vectors: float) -> str:
        results = [self._result(part, nodes, on_input, on_vectors * factor) for factor in (1, 1 + _NUDGE)]
        first, second = map(condensed, results)
        digits = _DIGITS_IN_FLOAT32 if self._digits(nodes) == _DIGITS else _DIGITS_AT_EXTREMES
        is_steady = results[0].isfinite().all() and abs(first - second) < 10**-_DIGITS_AT_EXTREMES
        return f"{first:.{digits}f}" if is_steady else _UNSTEADY

    def _result(self, part: Part, nodes: Sequence[Node], on_input: float = 1.0, on_vectors: float = 1.0) -> Tensor:
        given: dict[Value, Tensor] = {}
        for name in first_uses(list(nodes)).keys() & self.drawn:
            weight = self.weights[name]
            given[self.model.trace.named[name]] = weight if _is_matrix(weight.shape) else weight * on_vectors
        if part.start and part.end:
            x = _portable(part.start.view.shape, "stream") * on_input
            for name, view in part.reading.taps.items():
                given |= view.fill(_portable(view.shape, name))
            given |= part.start.view.fill(x)
            result = part.end.view.read(replay(part.end.view.values, given))
            return result - x if part.branches and result.shape == x.shape else result
        made = {value for node in part.nodes for value in node.outputs}
        for value in inputs_of_nodes(part.nodes):
            if value.varying and value.is_floating_point() and value not in made:
                given[value] = _portable(value.shape, "stream") * on_input
        return replay([part.nodes[-1].output], given)[0]

    def _run(self, shape: Sequence[int]) -> Mapping[str, Tensor]:
        images = self.model.pixels.convert(_portable((max(2, self.model.fixed_batch), *shape), "images"))
        return self.model.run(images, "on a checkpoint made up from its names", weights=self.weights)

    def _signed(self, nodes: Sequence[Node], result: Tensor, most_digits: int = _DIGITS) -> Signature:
        return Signature(self._digest(nodes), (f"{condensed(result):.{min(self._digits(nodes), most_digits)}f}",))

    def _digest(self, nodes: Sequence[Node]) -> str:
        used = sorted(first_uses(list(nodes)).keys() & self.drawn)
        listed = [(name, tuple(self.weights[name].shape)) for name in used]
        return hashlib.sha256(repr(listed).encode()).hexdigest()[:8]

    def _digits(self, nodes: Sequence[Node]) -> int:
        fixed = [self.weights[name] for name in first_uses(list(nodes)).keys() - self.drawn]
        is_rounded = has_float32_constants(nodes, [tensor for tensor in fixed if tensor.is_floating_point()])
        return self.float32_digits if is_rounded else _DIGITS


def _portable(shape: Iterable[int], name: str) -> Tensor:
    """Draw numbers of variance 1 that depend on nothing but the name."""
    generator = np.random.RandomState(zlib.crc32(name.encode()))
    return torch.from_numpy(np.asarray(generator.uniform(-(3**0.5), 3**0.5, tuple(shape))))


def _is_matrix(shape: Sequence[int]) -> bool:
    return sum(side > 1 for side in shape) > 1


def _by_name(model: ModelCase, names: Collection[str]) -> DrawnWeights:
    """Draw these tensors from their names and shapes alone, so that another initialisation changes nothing.

    A matrix keeps the size of its input. A vector is positive, since it may be a variance. The large matrices are
    windows on a few pools, as a large model's drawn weights are.
    """
    others, windows = {}, {}
    for name, tensor in model.contents.tensors.items():
        if name not in names:
            others[name] = model.weights[name]
        elif not _is_matrix(tensor.shape):
            others[name] = 0.7 + 0.3 * _portable(tensor.shape, name)
        else:
            deviation = (next(side for side in tensor.shape if side > 1) / tensor.numel()) ** 0.5
            if tensor.numel() < LEAST_OVERLAPPING:
                others[name] = deviation * _portable(tensor.shape, name)
            else:
                windows[name] = Window(deviation, zlib.crc32(name.encode()) % _POOL_STARTS, tensor.shape)
    return DrawnWeights(others, windows, dict(_pools(windows.values())))


def _pools(windows: Collection[Window]) -> Iterator[tuple[float, Tensor]]:
    for deviation in {window.bound for window in windows}:
        length = max(window.start + window.shape.numel() for window in windows if window.bound == deviation)
        yield deviation, deviation * _portable((length,), "pool")
