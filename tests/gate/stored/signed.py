"""The models behind torch-2.5.lock, which that torch wrote with signatures. None of them may change."""

import torch
import torch.nn.functional as F

from tests.gate.stored.released import rotary
from tests.models.editable import Mixer, Net

ACCEPT = {"layers.*.mixer": "ours"}


class LinearMixer(Mixer):
    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        q, k = F.elu(q) + 1, F.elu(k) + 1
        mixed = q @ (k.mT @ v) / (q @ k.sum(2, keepdim=True).mT + 1e-6)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Linear(Net):
    """It has an unknown core, and resamples its table for other images."""

    def __init__(self, image_size=16, patch_size=4, dim=32, depth=2, heads=4, num_classes=10):
        super().__init__(image_size, patch_size, dim, depth, heads, num_classes)
        self.side = image_size // patch_size
        for layer in self.layers:
            layer.mixer = LinearMixer(dim, heads)

    def forward(self, images):
        x, table = self.cut(images), self.table[1:].T.reshape(1, -1, self.side, self.side)
        if x.shape[2:] != table.shape[2:]:
            table = F.interpolate(table, x.shape[2:], mode="bicubic")
        x = torch.cat([(self.token + self.table[0]).expand(len(x), -1, -1), (x + table).flatten(2).mT], dim=1)
        return self.head(self.last(self.layers(x))[:, 0])


MODELS = {"Linear": Linear, "rotary": rotary}
