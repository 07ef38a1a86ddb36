"""Take the reference's gradients off the model's, each as soon as it is made, so that only one set is ever held."""

import math
from collections.abc import Collection
from functools import partial

import torch
from torch import Tensor, nn

from vitspec.recovery.sources import Source, WeightMap
from vitspec.recovery.views import largest
from vitspec.tracing.drawn_weights import Weights


class Remainders:
    def __init__(self, gradients: dict[str, Tensor], weights: Weights, trainable: Collection[str]) -> None:
        """`gradients` are the model's, on `weights`. They are used up."""
        self._left, self._weights, self._trainable = gradients, weights, trainable
        self._order: list[str] = []
        self._met: set[str] = set()
        self._scale = 1e-300  # the largest element of any that was taken off

    def follow(self, reference: nn.Module, roles: WeightMap) -> None:
        """From now on, each backward pass through `reference` is carried back through the weight map."""
        for role, parameter in reference.named_parameters():
            if names := [name for name in sorted(roles[role].names) if name in self._trainable]:
                self._order += names
                parameter.register_post_accumulate_grad_hook(partial(self._take_off, roles[role], names))
            else:
                parameter.requires_grad_(False)

    def errors(self) -> dict[str, float]:
        """What is left of each gradient, beside the largest of all, in the order of the reference's parameters."""
        sizes = {name: largest(self._left[name]) for name in dict.fromkeys(self._order) if name in self._met}
        return {name: math.inf if math.isnan(size) else size / self._scale for name, size in sizes.items()}

    def _take_off(self, source: Source, names: list[str], parameter: Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        assert gradient is not None
        self._met.update(names)
        if (view := source.view_of(self._left)) is not None:
            self._scale = max(self._scale, largest(gradient))
            view.sub_(gradient)
            return
        leaves = {name: self._weights[name].detach().requires_grad_() for name in names}
        with torch.enable_grad():
            shares = torch.autograd.grad(source.read({**self._weights, **leaves}), list(leaves.values()), gradient)
        for name, share in zip(names, shares, strict=True):
            self._scale = max(self._scale, largest(share))
            self._left[name] = self._left[name].sub_(share) if name in self._left else -share
