"""A lock holds what a model computes, in known and unknown parts alike, and not how that is written."""

import pytest

from tests.clauses.test_laws import DESIGNS, FIRST, LINE, MERGE, OUT, PAIRS
from vitspec.config.settings import Settings
from vitspec.judging.run import SuiteRun

ACCEPT = {"*": "ours"}
SCALE = "scores * self.size**-0.5"
TEMPERATURE = (
    *(OUT, f"{OUT}{LINE}self.heat = nn.Parameter(torch.zeros(heads, 1, 1))"),
    *(SCALE, f"{SCALE} * self.heat.exp()"),
)
LAYER_GATE = (
    *("self.mixer = ", f"self.gate = nn.Parameter(torch.ones(dim)){LINE}self.mixer = "),
    *("x + self.mixer", "x + self.gate.tanh() * self.mixer"),
)
OUTPUT_GATE = (OUT, f"{OUT}{LINE}self.gate = nn.Linear(dim, dim)", MERGE, f"{MERGE} * self.gate(x).tanh()")
RESAMPLED = (
    "x = x + self.table",
    LINE.join(
        [
            "side, grid = int((len(self.table) - 1) ** 0.5), [n // self.cut.stride[0] for n in images.shape[2:]]",
            "table = self.table[1:].T.reshape(1, -1, side, side)",
            "table = F.interpolate(table, grid, mode='bicubic') if grid != [side, side] else table",
            "x = x + torch.cat([self.table[:1], table.flatten(2)[0].T])",
        ]
    ),
)
PLACES = "at = torch.arange(x.shape[1], dtype=x.dtype)"
IN_ANOTHER_ORDER = "mixed = (q.softmax(-1) @ k.softmax(-2).mT) @ v"
# name -> the edits that make the model, the change, and words of the message
CHANGES = {
    "a temperature": (TEMPERATURE, ("self.heat.exp()", "F.softplus(self.heat)"), "`blocks.0.attn` computes something"),
    "a gate on a branch": (LAYER_GATE, ("tanh", "sigmoid"), "`blocks.0.attn` computes something"),
    "a gate on the heads": (OUTPUT_GATE, ("tanh", "sigmoid"), "`blocks.0.attn` computes something"),
    "the resampling": (RESAMPLED, ("bicubic", "bilinear"), "image the model computes something else"),
    "a core": (DESIGNS[FIRST], ("q.softmax(-1)", "q.sigmoid()"), "The accepted part `layers.*.mixer` computes"),
    "a clamp in a core": (DESIGNS[FIRST], (".mT @ v)", ".mT @ v.clamp(max=50))"), "`layers.*.mixer` computes"),
    "an eps in a core": (
        (PAIRS, "mixed = q * (k * v).mean(2, True) / (k.square().mean(2, True) + 1e-9)"),
        ("1e-9", "1e-8"),
        "`layers.*.mixer` computes",
    ),
    "a core at another size": (
        (PAIRS, "mixed = q * (k * v).mean(2, True) * self.size**-0.5"),
        ("self.size**-0.5", "(x.shape[2] / 2) ** -0.5"),
        "`layers.*.mixer` computes",
    ),
    "a distance that only a long sequence reaches": (
        (SCALE, f"{SCALE} - 0.1 * (at[:, None] - at).abs().clamp(max=32)", "q, k, v = ", f"{PLACES}{LINE}q, k, v = "),
        ("max=32", "max=33"),
        "computes something else",
    ),
}
REWRITES = {
    "another spelling of a core": (DESIGNS[FIRST], (DESIGNS[FIRST][1], IN_ANOTHER_ORDER)),
    "another order of a core's layers": (
        (*OUTPUT_GATE, "q, k, v = ", f"opening = self.gate(x){LINE}q, k, v = ", "self.gate(x).tanh", "opening.tanh"),
        (f"opening = self.gate(x){LINE}", "", "opening.tanh", "self.gate(x).tanh"),
    ),
    "another initialisation": (TEMPERATURE, ("torch.zeros(heads, 1, 1)", "torch.zeros(heads, 1, 1) + 0.1")),
    "a known attention becomes a core": (
        (),
        ("weights @ v", "(weights[..., None] * v[:, :, None]).cumsum(3)[..., -1, :]"),
    ),
}


def lock_of(path, **settings):
    return SuiteRun(path, Settings(accept=ACCEPT, **settings)).fingerprint()


def run_with(locked, path):
    return SuiteRun(path, Settings(examples=1, accept=ACCEPT, locked=locked))


def against(locked, path):
    return run_with(locked, path).check("structure.locked")


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_of_behaviour_fails_the_lock(name, edited):
    edits, change, words = CHANGES[name]
    locked = lock_of(edited(*edits))
    assert against(locked, edited(*edits)).status == "passed"
    check = against(locked, edited(*edits, *change))
    assert check.status == "failed" and words in check.message and check.location, check.message


@pytest.mark.parametrize("name", REWRITES)
def test_the_same_behaviour_passes_the_lock(name, edited):
    edits, change = REWRITES[name]
    check = against(lock_of(edited(*edits)), edited(*edits, *change))
    assert check.status == "passed", check.message


def test_no_seed_changes_a_lock(edited):
    path = edited(*DESIGNS[FIRST], *RESAMPLED)
    assert lock_of(path, seed=1) == lock_of(path, seed=2)


@pytest.mark.parametrize("edits", [(), DESIGNS[FIRST]])
def test_a_renamed_tensor_hides_no_change(edits, edited):
    renamed = (*edits, OUT, "self.back = nn.Linear(dim, dim)", "self.out(", "self.back(")
    locked = lock_of(edited(*edits))
    changed = against(locked, edited(*renamed, "mixed.transpose", "(mixed * mixed.abs()).transpose"))
    assert changed.status == "failed"
    run = run_with(locked, edited(*renamed))
    assert run.check("structure.locked").status == "passed"
    assert any("other names" in note for note in run.result().notes)
