"""Judge one clause on one model at one size, by its rules in conformance/."""

from dataclasses import replace

from vitspec.catalogue import CLAUSES
from vitspec.judging.drawing import for_drawn_examples
from vitspec.measuring.builds import Builds
from vitspec.measuring.case import ModelCase
from vitspec.outcome import Outcome, broken, worst
from vitspec.rules import Rule
from vitspec.workers.progress import report

_NOT_OF_A_LAYER = Outcome("absent", "Its subject lies outside this layer.")


def judge(clause: str, model: ModelCase, builds: Builds | None = None) -> Outcome:
    """Every structural rule runs. After a counterexample the others are left out, since they would only repeat it.

    `builds` is given at one size, which is where the rules that run once do.
    """
    harness = model.built.access.harness
    if harness and clause in harness.unasked:
        model.outcomes[clause] = _NOT_OF_A_LAYER
    if (traits := model.built.traits) and clause in traits.left_out:
        model.outcomes[clause] = Outcome("absent", traits.left_out[clause])
    if clause not in model.outcomes:
        report(f"{clause}, clause {list(CLAUSES).index(clause) + 1} of {len(CLAUSES)}")
        outcomes: list[Outcome] = []
        with model.threads():
            for rule in (rule for rule in model.rules if rule.clause == clause and (builds or not rule.once)):
                if rule.is_structural or all(outcomes):
                    outcomes.append(_run(rule, model, builds))
        outcome = _combined(outcomes or [Outcome("unverified", "conformance/ has no rule for it.")])
        is_scaffolds = harness and clause in harness.supplied and outcome.state == "held"
        model.outcomes[clause] = _NOT_OF_A_LAYER if is_scaffolds else outcome
    return model.outcomes[clause]


def _run(rule: Rule, model: ModelCase, builds: Builds | None) -> Outcome:
    def run(data: object = None) -> Outcome:
        return rule.run(model=lambda: model, parts=lambda: model.recovery, builds=lambda: builds, data=lambda: data)

    return (
        for_drawn_examples(run, rule.examples if model.is_small else 1, model.seed) if "data" in rule.needs else run()
    )


def _combined(outcomes: list[Outcome]) -> Outcome:
    if findings := [one for outcome in outcomes for one in outcome.findings]:
        return broken(*sorted(findings, key=lambda one: one.stage or 0))
    gravest = worst(outcomes)
    seen = (outcome.message for outcome in outcomes if outcome.state == "held" and outcome.message)
    return replace(gravest, message=" ".join(dict.fromkeys(seen))) if gravest.state == "held" else gravest
