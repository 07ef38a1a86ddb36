"""The models behind 01e12f8-parts.lock, beside those in tests/models/families. None of them may change."""

from torch import nn

from tests.models.editable import Mixer, Net

ACCEPT = {"cut": "tested elsewhere"}  # the stem of `hybrid`


class TalkingMixer(Mixer):
    def __init__(self, dim, heads):
        super().__init__(dim, heads)
        self.before, self.after = nn.Linear(heads, heads), nn.Linear(heads, heads)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT * self.size**-0.5
        weights = self.after(self.before(scores.movedim(1, 3)).softmax(2)).movedim(3, 1)
        return self.out((weights @ v).transpose(1, 2).flatten(2))


def talking_heads(image_size=16, patch_size=4, dim=32, depth=2, heads=4, num_classes=10):
    model = Net(image_size, patch_size, dim, depth, heads, num_classes)
    for layer in model.layers:
        layer.mixer = TalkingMixer(dim, heads)
    return model


def hybrid(image_size=16, patch_size=4, dim=32, depth=2, heads=4, num_classes=10):
    """Its stem has an activation that vitspec does not know."""
    model = Net(image_size, patch_size, dim, depth, heads, num_classes)
    model.cut = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.Softsign(), nn.Conv2d(8, dim, patch_size, patch_size))
    return model
