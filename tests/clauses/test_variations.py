"""Configurations, the flags that are tried unasked, and the lines that never ran."""

import json
import sys
from pathlib import Path

import pytest

from tests.clauses.tiers import CHEAP
from vitspec.catalogue import CLAUSES
from vitspec.config.settings import Settings
from vitspec.judging.run import SuiteRun
from vitspec.reporting.html import html_report
from vitspec.reporting.json_report import json_report
from vitspec.reporting.terminal import render, summary

SIGNATURE, LAST = "num_classes=10)", "        self.last = nn.LayerNorm(dim)\n"
END = "        return self.head(pooled)\n"
SCALE = "scaling.attention"


def with_argument(argument, statement):
    """The edits that give the constructor an argument, and the attention of each layer a `scale`."""
    in_layers = f"        for layer in self.layers:\n            {statement}\n"
    return (
        *(SIGNATURE, f"num_classes=10, {argument})", LAST, in_layers + LAST),
        *("self.size**-0.5", "self.scale", "        self.qkv =", "        self.scale = self.size**-0.5\n        self.qkv ="),
    )  # fmt: skip


SHARP = with_argument("sharp=False", "layer.mixer.scale = dim**-0.5 if sharp else layer.mixer.scale")
WINDOWS = (
    *with_argument("window_size=0", "layer.mixer.window = window_size if layer is self.layers[0] else 0"),
    "        q, k, v = self",
    "        if self.window:\n            return self.in_windows(x)\n        return self.attend(x)\n\n"
    "    def in_windows(self, x):\n        size = self.window\n        count = math.isqrt(x.shape[1]) // size\n"
    "        windows = x.view(len(x), count, size, count, size, -1).transpose(2, 3).reshape(-1, size**2, x.shape[2])\n"
    "        mixed = self.attend(windows).view(len(x), count, count, size, size, -1)\n"
    "        return mixed.transpose(2, 3).reshape(x.shape)\n\n    def attend(self, x):\n        q, k, v = self",
    *("        x = torch.cat([self.token.expand(len(x), -1, -1), x], dim=1)\n", "", "side * side + 1", "side * side"),
    *("        self.token = nn.Parameter(torch.zeros(1, 1, dim))\n", "        assert side % (window_size or 1) == 0\n"),
    *("x[:, 0]", "x.mean(1)"),
)
NOT_PUT_BACK = ("mixed.transpose(2, 3).reshape", "mixed.reshape")


def factory(arguments, name="small"):
    return END, f"{END}\n\ndef {name}():\n    return Net({arguments})\n"


def run(model, clauses=CHEAP, examples=1, **settings):
    result = SuiteRun(f"{model}:Net", Settings(examples=examples, **settings)).run(
        clause for clause in CLAUSES if clause in clauses
    )
    return result, {check.id: check for check in result.checks}


def test_a_fault_in_a_configuration_fails_under_the_name_of_its_factory(edited):
    result, checks = run(edited(*SHARP, *factory("dim=64, sharp=True")))
    assert result.cause == SCALE and checks[SCALE].message.startswith("As `small` builds it, with sharp=True: ")
    assert "if sharp" in checks[SCALE].findings[0].origin.source
    (entry,) = json.loads(json_report([result]))["results"][0]["configurations"]
    assert (entry["name"], entry["verdict"], entry["reason"]) == ("small", "fail", SCALE)
    assert "small, with sharp=True: fail" in render(summary([result]))


@pytest.mark.parametrize(("edit", "verdict"), [((), "pass"), (NOT_PUT_BACK, "fail")])
def test_the_windows_of_a_configuration_are_drawn_like_any_size(edit, verdict, edited):
    result, checks = run(edited(*WINDOWS, *edit, *factory("image_size=448, window_size=14")), examples=2)
    assert [configuration.verdict for configuration in result.configurations] == [verdict]
    if edit:
        assert (
            "window_size=14" not in checks[result.cause].case
            and "mixed.reshape" in checks[result.cause].location.source
        )


@pytest.mark.parametrize(("scale", "status"), [(0.25, "passed"), (0.125, "failed")])
def test_a_number_is_judged_at_the_widths_that_it_is_made_for(scale, status, edited):
    fixed = with_argument("qk_scale=None", "layer.mixer.scale = qk_scale or layer.mixer.scale")
    _, checks = run(edited(*fixed, *factory(f"dim=768, heads=48, qk_scale={scale}")), [SCALE])
    assert checks[SCALE].status == status


def test_a_configuration_that_cannot_be_built_is_no_pass(edited):
    needy = with_argument("fast=False", "fast and __import__('a_kernel_that_is_not_installed')")
    _, checks = run(edited(*needy, *factory("fast=True")))
    assert checks[SCALE].status == "unverified" and "a_kernel_that" in checks[SCALE].message


def test_a_fault_behind_a_flag_that_nothing_sets_warns_and_fails_only_if_asked(edited):
    model = edited(*SHARP)
    result, checks = run(model, [SCALE], strict=True)
    assert checks[SCALE].status == "warned" and result.cause is None
    assert checks[SCALE].message.startswith("With sharp=True, which nothing in the project sets: ")
    assert [(option.argument, option.verdict) for option in result.tried] == [("sharp", "fail")]
    assert run(model, options=True)[1][SCALE].status == "failed"


def test_a_line_that_a_tried_flag_reaches_has_run(edited):
    doubled = "        if self.doubled:\n            x = x * 2\n        x = x + self.table"
    flag = (SIGNATURE, "num_classes=10, doubled=False)", LAST, f"        self.doubled = doubled\n{LAST}")
    result, _ = run(edited(*flag, "        x = x + self.table", doubled), ["shape.output"])
    assert result.tried and not result.not_run


def test_a_flag_that_guards_no_code_is_not_tried(edited):
    model = edited(SIGNATURE, "num_classes=10, head_bias=True)", "(dim, num_classes)", "(dim, num_classes, head_bias)")
    assert not run(model)[0].tried


@pytest.mark.parametrize("call", ["kernel(x)", "kernel.apply(x)", "__import__('no_such_kernels').run(x)"])
def test_a_flag_whose_kernel_is_not_installed_is_not_tried(call, edited):
    fused = f"        if self.fused:\n            x = {call}\n        x = x + self.table"
    model = edited(
        *(SIGNATURE, "num_classes=10, fused=False)", LAST, f"        self.fused = fused\n{LAST}"),
        *("        x = x + self.table", fused, "class Net(", "kernel = None\n\n\nclass Net("),
    )
    result, checks = run(model, ["shape.output"])
    assert checks["shape.output"].status == "passed" and not result.tried and result.not_run


def test_a_flag_that_takes_the_positions_away_gets_no_warning(edited):
    table = "nn.Parameter(torch.randn(side * side + 1, dim))"
    model = edited(SIGNATURE, "num_classes=10, positions=True)", table, f"{table} if positions else 0")
    result, checks = run(model, ["permutation.sensitive"])
    assert result.tried[0].verdict == "fail" and checks["permutation.sensitive"].status == "passed"


@pytest.mark.parametrize(("choice", "status"), [("", "passed"), ("mean", "warned")])
def test_logits_for_each_token_pass_only_if_a_choice_is_turned_off(choice, status, edited):
    choose = f"        assert pool in ('token', {choice!r})\n        self.pool = pool\n"
    pooling = "x[:, 0] if self.pool == 'token' else x"
    model = edited(SIGNATURE, "num_classes=10, pool='token')", LAST, choose + LAST, "x[:, 0]", f"({pooling})")
    result, checks = run(model, ["shape.output"])
    assert result.tried and checks["shape.output"].status == status


@pytest.mark.parametrize(("output", "status"), [("(x.mean(1) if self.choice else x)", "passed"), ("x", "failed")])
def test_a_choice_that_is_off_excuses_logits_for_each_token_only_if_it_would_pool(output, status, edited):
    keep = f"        self.choice = choice\n{LAST}"
    model = edited(SIGNATURE, "num_classes=10, choice='')", LAST, keep, "x[:, 0]", output)
    assert run(model, ["shape.output"])[1]["shape.output"].status == status


@pytest.mark.parametrize(("options", "status"), [(False, "warned"), (True, "failed")])
def test_a_window_that_nothing_sets_is_tried(options, status, edited):
    _, checks = run(edited(*WINDOWS, *NOT_PUT_BACK), ["structure.windows", "shape.grid"], examples=2, options=options)
    assert status in (checks["structure.windows"].status, checks["shape.grid"].status)


@pytest.mark.parametrize(
    ("statement", "status"),
    [
        ("window_size if layer is self.layers[0] else 0", "passed"),
        ("window_size if local else 0", "passed"),
        ("0", "failed"),
        ("2 if window_size else 0", "failed"),
    ],
)
def test_a_window_size_must_change_something(statement, status, judge, edited):
    edit = [text.replace("window_size if layer is self.layers[0] else 0", statement) for text in WINDOWS]
    check = judge(edited(*edit, "window_size=0", "window_size=0, local=False"), "structure.options")
    assert check.status == status, check.message
    assert status == "passed" or "`window_size` changes nothing" in check.message


NEVER = """        if getattr(self, "patched", None):
            x = x * 2
        if x.shape[-1] == 1:
            words = "too narrow"
            raise ValueError(words)
        if x.dtype == torch.float16:
            x = x.contiguous()
        if x.ndim == 3:
            return self.head(x[:, 0])
        return self.head(x)

    def unused(self):
        \"\"\"No line.\"\"\"
        return 1
"""


def test_the_lines_that_never_ran_are_listed_with_their_conditions(edited):
    model = edited(f"        pooled = x[:, 0]\n{END}", NEVER)
    result, _ = run(model, ["equivalence.paths"])
    assert [(line.location.source, line.condition) for line in result.not_run] == [
        ("x = x * 2", "getattr(self, 'patched', None)"),
        ("return self.head(x)", "not (x.ndim == 3)"),
        ("return 1", "a call of Net.unused"),
    ]
    first = str(result.not_run[0].location)
    assert json.loads(json_report([result]))["results"][0]["not_run"][0]["location"] == first
    assert f"Not run       3 lines, from {Path(first).name} (getattr" in render(summary([result]))
    assert first in html_report([result]) and not run(edited())[0].not_run


def test_a_line_that_only_a_configuration_runs_has_run(edited):
    assert not run(edited(*WINDOWS, *factory("window_size=2")))[0].not_run


def test_a_trace_function_that_is_running_still_sees_the_models_lines(edited):
    model, seen = edited(), set()

    def tracer(frame, event, argument):
        if frame.f_code.co_filename != model:
            return None
        seen.add((frame.f_code.co_name, event))
        return tracer

    before = sys.gettrace()
    sys.settrace(tracer)
    try:
        result, _ = run(model, ["shape.output"])
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(before)
    assert ("forward", "line") in seen and not result.not_run
