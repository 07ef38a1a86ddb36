"""A finding's origin is the line to change, where that is not the line that ran."""

from tests.clauses.tiers import in_both_tiers

LINE = "\n        "
SCALE = "scores * self.size**-0.5"
HELPER = "def skip(x, branch, weight):\n    return x + weight * branch\n\n\nclass Layer"

# name -> (the cause, a piece of the origin's line or None, then the edits)
ORIGINS = {
    "a scale that the constructor sets": (
        *("scaling.attention", "self.scale = dim"),
        *("self.out =", f"self.scale = dim**-0.5{LINE}self.out =", SCALE, "scores * self.scale"),
    ),
    "a divisor that the constructor sets": (
        *("scaling.attention", "self.root = "),
        *("self.out =", f"self.root = math.sqrt(dim){LINE}self.out =", SCALE, "scores / self.root"),
    ),
    "a scale that is set again from outside": (
        *("scaling.attention", "self.mixer.scale = 0.9"),
        *("self.out =", f"self.scale = self.size**-0.5{LINE}self.out =", SCALE, "scores * self.scale"),
        *("self.up, self.down =", f"self.mixer.scale = 0.9{LINE}self.up, self.down ="),
    ),
    "a scale in a local variable": (
        *("scaling.attention", "factor = x.shape"),
        *("scores = q @", f"factor = x.shape[-1] ** -0.5{LINE}scores = q @", SCALE, "scores * factor"),
    ),
    "a scale that is computed where it is used": ("scaling.attention", None, SCALE, "scores * self.heads**-0.5"),
    "a squeeze before the crash": (
        *("shape.output", "squeeze()"),
        *("self.cut(images).flatten(2).mT", "self.cut(images).flatten(2).mT.squeeze()"),
    ),
    "the caller of a shared helper": (
        *("structure.residual", "return skip(x, self.down(hidden), 0.5)"),
        *("class Layer", HELPER, "x + self.mixer(self.first(x))", "skip(x, self.mixer(self.first(x)), 1)"),
        *("x + self.down(hidden)", "skip(x, self.down(hidden), 0.5)"),
    ),
    "a helper that is wrong for every caller": (
        *("structure.residual", None),
        *("class Layer", HELPER.replace("weight *", "0.5 *")),
        *("x + self.mixer(self.first(x))", "skip(x, self.mixer(self.first(x)), 1)"),
        *("x + self.down(hidden)", "skip(x, self.down(hidden), 1)"),
    ),
    "a norm that overwrites the stream": (
        *("structure.residual", "x = self.first(x)"),
        *("x = x + self.mixer(self.first(x))", f"x = self.first(x){LINE}x = x + self.mixer(x)"),
    ),
    "a softmax layer with the wrong axis": (
        *("scaling.softmax", "nn.Softmax(dim=2)"),
        *("self.out =", f"self.soft = nn.Softmax(dim=2){LINE}self.out =", "scores.softmax(-1)", "self.soft(scores)"),
    ),
    "torch's encoder layer without norm_first": (
        *("structure.norm", "layer = nn.TransformerEncoderLayer"),
        "self.layers = nn.Sequential(*(Layer(dim, heads) for _ in range(depth)))",
        f"layer = nn.TransformerEncoderLayer(dim, heads, dim, 0.0, batch_first=True){LINE}"
        "self.layers = nn.TransformerEncoder(layer, depth)",
    ),
}


@in_both_tiers(ORIGINS)
def test_the_origin_is_the_line_to_change(name, examine_fault, edited):
    cause, line, *edits = ORIGINS[name]
    result = examine_fault(f"{edited(*edits)}:Net", [cause])
    assert result.cause == cause
    origin = next(check.findings[0].origin for check in result.checks if check.id == cause)
    if line is None:
        assert origin is None
    else:
        assert line in origin.source
