"""The clauses that compare numbers."""

from dataclasses import replace

from vitspec.clauses import rounding
from vitspec.clauses.batching import batch, last_alone
from vitspec.clauses.judging import judges
from vitspec.clauses.outcome import Outcome, broken, held
from vitspec.clauses.randomness import training
from vitspec.clauses.specimen import TOLERANCE, Specimen
from vitspec.clauses.verification import verification
from vitspec.recovery.sheets import relative_error
from vitspec.results import Finding, Location
from vitspec.tracing.differences import departures


@judges("equivalence.forward")
def forward(specimen: Specimen) -> Outcome:
    specimen.require_reference()
    stages = specimen.study(verification).stages
    worst = max(stage.error or 0 for stage in stages)
    if first := next((stage for stage in stages if (stage.error or 0) > TOLERANCE), None):
        seen = f"The model first leaves the reference at `{first.name}`, by {first.error:.2g}; at worst by {worst:.2g}."
        return broken(Finding("equivalence.forward", seen, f"Expected agreement to {TOLERANCE:g}.", first.location))
    return held(f"{len(stages)} stages and outputs match the reference to {worst:.1e}.")


@judges("equivalence.gradients")
def gradients(specimen: Specimen) -> Outcome:
    specimen.require_reference()
    study = specimen.study(verification)
    if study.crash:
        return broken(study.crash.finding("equivalence.gradients", "Is a tensor changed in place after it is used?"))
    wrong = [name for name, error in study.gradients.items() if error > TOLERANCE]
    worst = max(study.gradients.values())
    if wrong:
        named = wrong[-1] if wrong[-1] == "the input" else f"`{wrong[-1]}`"
        seen = (
            f"{len(wrong)} of {len(study.gradients)} gradients, such as that of {named}, are off by up to {worst:.2g}."
        )
        mend = "If the forward pass agrees, look for a detach, .data or no_grad, or a hand-written backward."
        return broken(Finding("equivalence.gradients", seen, mend, detached_at(specimen)))
    return held(f"The gradients of the input and {len(study.gradients) - 1} tensors match to {worst:.1e}.")


@judges("equivalence.paths")
def paths(specimen: Specimen) -> Outcome:
    specimen.require_vit()
    explicit, everyone = specimen.study(batch).outputs, specimen.images(specimen.batch)
    images = everyone if specimen.is_small else everyone[-1:]
    for grad, path in ((True, "With the model's own kernels"), (False, "Under no_grad")):
        shared = grad and not specimen.is_small
        returned = specimen.study(last_alone) if shared else specimen.run(images, path.lower(), grad=grad)
        outputs = specimen.by_image(returned, len(images))
        error = max(relative_error(outputs[name], explicit[name][-len(images) :]) for name in explicit)
        if error > TOLERANCE:
            parted = departures(
                specimen.record(images, path.lower(), grad=grad).outputs.values(), specimen.record(images, "")
            )
            return _differs(f"{path}, the output differs by {error:.2g}", parted[0].location if parted else None)
    train = specimen.study(training)
    if train.error > TOLERANCE:
        seen = f"In train mode, with each random mask at its mean, the output differs from eval's by {train.error:.2g}"
        return _differs(seen, train.departs_at, "training.dropout" if train.by_a_mask else None)
    if train.gradient_error > TOLERANCE:
        seen = f"In train mode the outputs agree with eval's, but the gradients differ by {train.gradient_error:.2g}"
        return _differs(seen, train.departs_at)
    if specimen.settings.device != "cpu" and (finding := rounding.on_each_kernel(specimen)):
        return broken(finding)
    return held("Fused and explicit attention, grad and no-grad, eval and train agree.")


@judges("equivalence.precision")
def precision(specimen: Specimen) -> Outcome:
    return rounding.judge(specimen)


def detached_at(specimen: Specimen) -> Location | None:
    """The line at which the gradient is cut. A row's maximum, taken off before a softmax, needs none."""
    cut = [node for node in specimen.scope.nodes if node.detached and node.output.tensor.is_floating_point()]
    harmless = {"amax", "max"}
    cut = [
        node for node in cut if harmless.isdisjoint({node.name, *(v.node.name for v in node.inputs if v.node)})
    ] or cut
    loose = (value.location for name, value in specimen.trace.outputs.items() if name in specimen.trace.detached)
    return cut[0].location if cut else next(loose, None)


def _differs(seen: str, location: Location | None, because: str | None = None) -> Outcome:
    outcome = broken(Finding("equivalence.paths", f"{seen}.", "Every path must compute the same function.", location))
    return replace(outcome, because=because)
