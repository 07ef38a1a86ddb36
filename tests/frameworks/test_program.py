"""The loop that runs the graphs of all frameworks."""

import weakref

import pytest
import torch

from vitspec.frameworks.program import Instruction, Program
from vitspec.locations import Recorded, SourcePlace, raised_at

NOWHERE = SourcePlace((), "")


def test_a_given_value_replaces_a_constant_and_an_edit_replaces_a_result():
    instructions = [
        Instruction(torch.add, ["x", "bias"], ["sum"], NOWHERE),
        Instruction(torch.aminmax, ["sum"], ["low", "high"], NOWHERE),
    ]
    program = Program(instructions, {"bias": torch.tensor(10.0)}, ["low", "high"])
    x = torch.tensor([1.0, 2.0])
    assert program.run({"x": x}) == [11, 12]
    assert program.run({"x": x, "bias": x}) == [2, 4]
    assert program.run({"x": x}, edits={"sum": torch.neg}) == [-12, -11]


def test_a_value_is_freed_after_its_last_reader_unless_it_is_an_output():
    references = []

    def doubled(x):
        references.append(weakref.ref(x))
        return 2 * x

    def which_are_alive(x):
        return torch.tensor([reference() is not None for reference in references])

    instructions = [Instruction(doubled, [number], [number + 1], NOWHERE) for number in range(4)]
    instructions.append(Instruction(which_are_alive, [4], ["alive"], NOWHERE))
    _, alive = Program(instructions, {}, [2, "alive"]).run({0: torch.ones(1)})
    assert alive.tolist() == [True, False, True, False]  # the caller still holds the input


def test_a_crash_is_at_the_line_that_the_instruction_stands_for():
    place = SourcePlace(((Recorded("model.py", "forward", {7: "y = x @ x"}), 7),), "")
    program = Program([Instruction(torch.matmul, ["x", "x"], ["y"], place)], {}, ["y"])
    with pytest.raises(RuntimeError) as crash:
        program.run({"x": torch.ones(2, 3)})
    location = raised_at(crash.value)
    assert (location.line, location.source) == (7, "y = x @ x")
