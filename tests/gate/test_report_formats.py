"""Each report, from made-up results."""

import json
import math
import re
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest
from gate_samples import CASE, FACTS, LINE, failing, model_summary, passing, result_with, unloadable, unrecognised
from markdown_it import MarkdownIt

from vitspec.catalogue import CLAUSES
from vitspec.folding import fold_roles
from vitspec.reporting import github
from vitspec.reporting.description import Description
from vitspec.reporting.html import html_report
from vitspec.reporting.json_report import json_report
from vitspec.reporting.terminal import render, summary
from vitspec.results import (
    Check,
    ConfigurationCase,
    Finding,
    Location,
    NotRun,
    Omission,
    OptionCase,
    PartReport,
    left_out,
)

AWKWARD = "<b id=x>[bold]a|b[/bold] `c` ``` *d* $e$ 100%,f: [g](h)"


def awkward():
    line = Location(f"{AWKWARD}.py", 1, AWKWARD, AWKWARD, AWKWARD)
    result = failing(AWKWARD, f"{AWKWARD}\n::error::second line\n```\n<b id=x>", line)
    texts = {"case": AWKWARD, "headline": AWKWARD, "variants": (AWKWARD,), "roles": {AWKWARD: AWKWARD}}
    texts["parts"] = (PartReport(AWKWARD, "unknown", "accepted", AWKWARD, line, AWKWARD, AWKWARD),)
    result = replace(result, unused_accepts={AWKWARD: AWKWARD})
    checks = (Check("shape.output", "waived", AWKWARD, waiver=AWKWARD), *result.checks[1:])
    return replace(result, checks=checks, notes=(AWKWARD,), summary=replace(result.summary, **texts))


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text += text

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


def test_the_cause_leads_and_its_consequences_are_folded_under_it():
    text = render(summary([failing()], ["--vit-arg=pool=a b"]), width=40)
    assert text.split("\n\n")[1].splitlines() == [
        "FAIL scaling.attention   mypkg/vit.py:31 in Attention.forward (blocks.0.attn)",
        "    scores = (q @ k.mT) * self.scale",
        "  Attention logits are scaled by 0.2041.",
        "  Expected 0.3536.",
        f"  Smallest case: {CASE}",
        "  Replay: pytest conformance --impl mypkg.vit -k scaling --vit-seed 0 '--vit-arg=pool=a b'",
        "  Also failing because of this: equivalence.forward, equivalence.gradients",
        "  Not judged because of this: equivalence.paths",
    ]
    assert re.findall(r"^(?:FAIL|WARN) (\S+)", text, re.MULTILINE)[1:] == ["permutation.invariant", "shape.refusal"]
    assert text.startswith("Verdict       FAIL  scaling.attention\n")


def test_each_independent_finding_of_a_clause_is_shown():
    findings = tuple(Finding("structure.norm", seen, "Mend it.") for seen in ("Post-norm.", "Over tokens."))
    text = render(summary([result_with(Check("structure.norm", "failed", "Post-norm.", findings))]))
    assert "Post-norm." in text and "Over tokens." in text and text.count("Mend it.") == 1


def test_a_failure_is_shown_when_its_cause_was_not_selected():
    result = result_with(
        left_out("scaling.attention"),
        Check("equivalence.forward", "failed", "Outputs differ.", because="scaling.attention"),
    )
    assert "\n\nFAIL equivalence.forward\n  Outputs differ." in render(summary([result]))


def test_a_clause_that_was_left_out_is_known_by_its_mark_whatever_its_words():
    reworded = replace(left_out("scaling.attention"), message="Left out by -k.")
    assert "the selected clauses hold" in render(summary([result_with(reworded)]))
    assert "the selected clauses hold" not in render(summary([result_with(replace(reworded, is_left_out=False))]))


def test_a_lost_thread_is_told_once():
    assert render(summary([unrecognised()])).count("No attention was found.") == 1


def test_waivers_are_reported_used_or_not():
    used, unused = Check("scaling.attention", "waived", "x", waiver="old"), Check("shape.output", "passed", waiver="y")
    text = render(summary([result_with(used, unused)]))
    assert "WAIVED scaling.attention\n  x\n  Reason: old" in text
    assert "UNUSED WAIVER shape.output\n  This waiver is no longer needed." in text


def test_a_sweep_ends_in_a_table_that_keeps_long_names():
    results = [passing("timm:" + "Z" * 90), failing(), unrecognised(), unloadable()]
    assert render(summary(results), width=80).count("Z") == 90
    text = render(summary(results), width=160)
    assert re.search(r" pass +3.0e-16 +no qkv bias$", text, re.MULTILINE)
    assert re.search(r"^mypkg.vit +fail +3.1e-02 +scaling.attention at mypkg/vit.py:31$", text, re.MULTILINE)
    assert text.startswith("4 models: 1 pass, 1 fail, 1 unverified, 1 error")


def test_users_text_stays_text_in_the_terminal():
    assert f"Model         {AWKWARD}" in render(summary([awkward()]))
    assert render(summary([passing(AWKWARD), passing()]), width=200).count(AWKWARD) == 1
    assert "\x1b" not in render(summary([failing(seen="\x1b[2J")]))


def test_the_json_has_exactly_the_documented_fields():
    page = (Path(__file__).parents[2] / "docs/reports.md").read_text(encoding="utf-8")
    sections = re.findall(r"^### An? (\w+)\n\n(.*?)\n\n", page, re.MULTILINE | re.DOTALL)
    documented = {name: re.findall(r"^\| `(\w+)`", table, re.MULTILINE) for name, table in sections}

    report = json.loads(json_report([failing()]))
    (result,) = report["results"]
    check = next(check for check in result["checks"] if check["id"] == result["cause"])
    written = {"result": result, "check": check, "finding": check["findings"][0], "stage": result["stages"][0]}
    written["part"] = json.loads(json_report([awkward()]))["results"][0]["parts"][0]
    tried = replace(failing(), options=(OptionCase("pool", "'mean'", "pass"),))
    written["option"] = json.loads(json_report([tried]))["results"][0]["options"][0]
    line = Location("zoo.py", 3)
    shipped = ConfigurationCase("small", ("base",), "rotary=True", line, "pass")
    further = replace(failing(), configurations=(shipped,), not_run=(NotRun(line, "self.rotary"),))
    (entries,) = json.loads(json_report([further]))["results"]
    written["configuration"], written["line"] = entries["configurations"][0], entries["not_run"][0]
    unseen = result_with(Check("shape.output", "passed", not_looked_at=(Omission("test_defaults", "None.", True),)))
    written["omission"] = json.loads(json_report([unseen]))["results"][0]["checks"][0]["not_looked_at"][0]
    assert {name: list(fields) for name, fields in written.items()} == documented
    assert (report["format"], result["verdict"], result["architecture"]) == (1, "fail", FACTS)
    assert (check["status"], check["location"], result["checks"][0]["location"]) == ("failed", "mypkg/vit.py:31", None)


def test_numbers_that_are_not_finite_break_no_report():
    result = replace(failing(), max_error=math.nan, summary=model_summary([None, 0.0, math.inf, *[math.nan] * 7]))
    (written,) = json.loads(json_report([result]), parse_constant=pytest.fail)["results"]
    assert (written["max_error"], written["stages"][2]["error"]) == ("nan", "inf")
    assert len(Page(html_report([result])).all("img")) == 2


def test_annotations_point_at_the_line_from_the_top_of_the_repository(repo):
    first, *others = github.annotations([failing()], repo.parent)
    assert first.startswith(
        f"::error file={repo.name}/mypkg/vit.py,line=31,title=FAIL scaling.attention (mypkg.vit)::Attention logits"
    )
    assert [line.split()[0] for line in others] == ["::error", "::warning"]
    (outside,) = github.annotations([unrecognised()], repo / "elsewhere")
    assert outside.startswith("::error title=UNVERIFIED")


def test_users_text_stays_text_on_github(repo):
    for line in github.annotations([awkward()], repo):
        assert re.fullmatch(r"::\w+ (file=[^:,\n]+,line=1,)?title=[^:,\n]+::[^\n]+", line)
    assert "100%25%2Cf%3A" in next(github.annotations([awkward()], repo))
    assert re.fullmatch(r"::stop-commands::(\w+)\n::error::x\n::\1::", github.without_commands("::error::x"))

    page = Page(MarkdownIt().enable("table").render(github.step_summary([awkward(), passing()])))
    assert not any(map(page.all, ("b", "a", "em")))
    assert (len(page.all("td")), len(page.all("pre"))) == (8, 1)
    assert f"\n{AWKWARD}\n" in page.text


def test_the_page_is_self_contained_and_users_text_stays_text():
    page = Page(html_report([awkward()]))
    assert [image["src"][:22] for image in page.all("img")] == ["data:image/png;base64,"] * 3
    assert not page.all("script") and not page.all("link")
    assert not any(attributes.get("id") == "x" for _, attributes in page.tags)
    assert AWKWARD in page.text and "[2, 3, 5, 5]" in page.text
    assert sum("first" in div.get("class", "").split() for div in page.all("div")) == 1


def test_a_sweeps_page_has_a_cell_for_each_model_and_clause():
    page = Page(html_report([passing(), unrecognised(AWKWARD), unloadable()]))
    assert sum(cell.get("class", "").startswith("cell") for cell in page.all("td")) == 3 * len(CLAUSES)
    assert not any(attributes.get("id") == "x" for _, attributes in page.tags)
    assert "Did you mean mypkg.vit?" in page.text


def test_roles_are_folded_only_where_every_block_agrees():
    alike = {f"layer_{n}.mlp.1.bias": f"block {n} mlp fc2 bias" for n in range(3)}
    unlike = {"layer_0.g": "block 0 MLP norm weight", "layer_1.g": "block 1 MLP norm weight", "layer_2.g": "unused"}
    assert fold_roles(alike | unlike) == {"layer_N.mlp.1.bias": "block N mlp fc2 bias", **unlike}


def test_a_description_shows_in_a_terminal_and_in_a_notebook():
    description = Description(failing(AWKWARD))
    for text in (str(description), Page(description._repr_html_()).text):
        for part in (AWKWARD, "blocks.0-1.attn", "heads=3", "[2, 3, 5, 5]", "the class token", LINE.source):
            assert part in text


def test_annotations_that_github_would_drop_are_listed_in_the_last(repo):
    results = [replace(failing(), impl=f"model_{number}") for number in range(25)]
    every = sum(line.startswith("::error") for line in github.annotations(results[:1], repo)) * len(results)
    errors = [line for line in github.annotations(results, repo) if line.startswith("::error")]
    assert len(errors) == 10 and all(f"(model_{number})::" in errors[number] for number in range(9))
    assert f"title=vitspec has {every - 9} more findings" in errors[-1] and "(model_24)" in errors[-1]


def test_a_checkout_in_a_folder_of_the_workspace(repo):
    (repo / ".git").mkdir()
    assert next(github.annotations([failing()], repo.parent)).startswith("::error file=mypkg/vit.py,line=31,")


@pytest.mark.parametrize("room", [100, 900, 4000])
def test_the_summary_fits_into_what_the_step_has_left(room, repo, monkeypatch):
    (repo / "summary.md").write_bytes(b" " * (2**20 - room))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(repo / "summary.md"))
    summary = github.step_summary([passing()] * 20 + [failing()] * 5)
    assert len(summary.encode()) <= room
    if room > 100:
        assert "❌" in summary and "so this lacks" in summary and summary.count("```") % 2 == 0
