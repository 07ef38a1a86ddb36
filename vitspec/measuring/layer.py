"""Tell a layer that is checked alone from the scaffold around it, which has no line in the user's code."""

from dataclasses import dataclass

from vitspec.implementations.harness import Harness
from vitspec.recovery.part import MLP, Part
from vitspec.recovery.recovered import Recovery
from vitspec.results import Facts


@dataclass(frozen=True)
class Layer:
    recovery: Recovery
    harness: Harness

    @property
    def parts(self) -> list[Part]:
        """The parts that run a line of the user's code."""
        return [part for part in self.recovery.parts if any(node.stack for node in part.nodes)]

    def words(self) -> str:
        kinds = " and ".join(dict.fromkeys("MLP" if part.kind == MLP else part.kind for part in self.parts))
        return f"one layer, of {kinds}"

    def own_facts(self, facts: Facts) -> Facts:
        """Leave out the facts of the scaffold, which supplies the norm and the sum of a layer that lacks them."""
        scopes = [f"{part.name}." for part in self.parts]
        if not self.harness.lacks_norm:
            scopes += [f"{part.name}_residual." for part in self.parts]
        return {key: fact for key, fact in facts.items() if key.startswith(tuple(scopes))}
