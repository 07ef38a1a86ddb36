"""Which clauses a run owes for each model, and what dropped those that it does not have.

Only `-k` and the paths and ids that name the suite make a run owe less. Whatever else drops a test was written with the
repo's own tests in mind, and must not turn the gate green.
"""

from pathlib import Path

import pytest

from vitspec import SUITE
from vitspec.catalogue import CLAUSES
from vitspec.compat import matches_keywords, matches_markers
from vitspec.suite.nodes import RUN, ClauseItem, file_of

# By model and clause: what dropped its test, or "" if it is to run. Plain values, which xdist can carry.
Owed = dict[str, dict[str, str]]

BY_A_HOOK = "a hook of a conftest or a plugin dropped them"


def owed_clauses(session: pytest.Session) -> Owed:
    config, kept = session.config, set(session.items)
    run, keywords = config.stash[RUN], config.option.keyword.strip()
    named = [(Path(config.invocation_params.dir, path).resolve(), test) for path, test in map(_split, config.args)]
    owed: Owed = {}
    for job in run.jobs:
        for clause in CLAUSES:
            item = run.collected.get((job.impl, clause))
            file, tests = SUITE / file_of(clause), ("", clause, f"{clause}[{job.impl}]")
            is_named = any(file.is_relative_to(path) and test in tests for path, test in named)
            if item in kept:
                owed.setdefault(job.impl, {})[clause] = ""
            elif is_named and not (item and keywords and not matches_keywords(item, keywords)):
                owed.setdefault(job.impl, {})[clause] = _dropped_by(config, item)
    return owed


def _split(argument: str) -> tuple[str, str]:
    path, _, test = argument.partition("::")
    return path, test


def _dropped_by(config: pytest.Config, item: ClauseItem | None) -> str:
    """`item` is None if its file was never collected."""
    option = config.option
    if item and option.markexpr and not matches_markers(item, option.markexpr):
        return f"the marker expression `-m {option.markexpr}`, from addopts or the command line, deselected them"
    if item and item.nodeid.startswith(tuple(option.deselect or ())):
        return "--deselect dropped them"
    if getattr(option, "lf", False):
        return "--lf dropped them, since it runs only what failed last time"
    if getattr(option, "stepwise", False):
        return "--stepwise dropped them"
    if item is None:
        return "--ignore, --ignore-glob or a conftest kept their file from being collected"
    return BY_A_HOOK
