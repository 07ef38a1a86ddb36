"""Judge one clause on one model at one size, by its rules in conformance/."""

from dataclasses import replace

from vitspec.catalogue import CLAUSES
from vitspec.judging.drawing import for_drawn_examples
from vitspec.measuring.builds import Builds
from vitspec.measuring.case import ModelCase
from vitspec.measuring.likeness import Likeness
from vitspec.outcome import Held, NotLookedAt, Outcome, is_refuted
from vitspec.rules import Rule
from vitspec.workers.progress import report

_NOT_OF_A_LAYER = NotLookedAt("Its subject lies outside this layer.", is_absent=True)


def judge(
    clause: str, model: ModelCase, builds: Builds | None = None, likeness: Likeness | NotLookedAt | None = None
) -> dict[str, Outcome]:
    """Return how each rule of the clause ends, by the rule's name.

    Every structural rule runs. After a counterexample the others do not, since they would only repeat it. `builds`
    is given at one size, which is where the rules that run once do.
    """
    report(f"{clause}, clause {list(CLAUSES).index(clause) + 1} of {len(CLAUSES)}")
    outcomes: dict[str, Outcome] = {}
    with model.threads():
        for rule in model.rules:
            if rule.clause != clause or (rule.once and not builds):
                continue
            if rule.is_structural or not is_refuted(outcomes.values()):
                outcomes[rule.name] = _outcome(rule, model, builds, likeness)
            else:
                outcomes[rule.name] = NotLookedAt("An earlier rule of this clause is broken.", because=clause)
    return outcomes


def _outcome(rule: Rule, model: ModelCase, builds: Builds | None, likeness: Likeness | NotLookedAt | None) -> Outcome:
    def run(data: object = None) -> Outcome:
        return rule.run(
            model=lambda: model,
            parts=lambda: model.recovery,
            builds=lambda: builds,
            likeness=lambda: likeness,
            data=lambda: data,
        )

    harness, traits = model.built.access.harness, model.built.traits
    if harness and rule.clause in harness.unasked:
        return _NOT_OF_A_LAYER
    if traits and rule.clause in traits.left_out:
        return NotLookedAt(traits.left_out[rule.clause], is_absent=True)
    outcome = for_drawn_examples(run, rule.examples, model.seed) if "data" in rule.needs else run()
    if harness and rule.clause in harness.supplied and isinstance(outcome, Held):
        return replace(_NOT_OF_A_LAYER, remarks=outcome.remarks)  # it holds of the scaffold
    return outcome
