"""The specification of the Vision Transformer: a module for each family of clauses, and in it the rules of each.

    pytest conformance --impl mypkg.vit

Every verdict comes from these rules, in pytest, in `vitspec check` and in `assert_conforms` alike. Each rule runs at
each of the drawn sizes, and ends in one of three ways:

    held           it returns `Held`, with what it saw.
    broken         it yields a finding for every counterexample.
    not looked at  it raises `Unverified` with the reason, which keeps its clause from passing; or `NotApplicable`,
                   if its subject does not exist. Reports list both. A rule that ends in any other way has not looked.

On its way it may also yield a `Note`, for what the user should hear of and what decides no verdict, or an `Agreement`,
which is the worst error against the reference. A model's size may change how a rule looks, and never whether.

A rule names what it takes as its arguments, and writes to none of them:

    parts     what was measured of the model's parts. `parts.of(Logits)` gives each such measurement, and then leaves
              the clause unverified if a part that was not read may hold another. `parts.faults(kind)` gives the
              measurements that no spec can express, such as heads that are split across tokens. The reading of a part
              has stopped at each. A rule judges these before it asks for anything else.
    model     the model itself, to be run in float64 on drawn weights. `model.study(measure)` makes a measurement
              once, for all the rules that ask for it. vitspec/measuring/case.py has the rest: `images`, `run` and
              `by_image` to call it, and `require_vit` and `require_torch`, which end a rule that cannot look.
    builds    further builds of it: with other arguments, on a large grid, at its defaults. A rule that takes this, or
              that says `once`, runs at the smallest size alone.
    likeness  its architecture beside that of the model that `--vit-like` names. It is None if none is named, and a
              `NotLookedAt` if either could not be read.
    data      Hypothesis's `st.data()`. A draw that fails is shrunk.

A *spec* says what a part computes, but for its weights. A rule whose faults a spec can express, such as a wrong scale,
also declares a `correction`: a function of a spec and of the stream that enters its part, which returns the spec as it
should be. While the clause is broken and not waived, the reference is built with that correction, so the comparison
with it shows what the fault costs.

All else that a rule uses comes from `vitspec.toolkit`, which lists it by subject.

Clauses are *must* unless they say *should*. B is the batch, P the side of a patch, N the number of patches, T = N +
prefix tokens, D the width, d the size of a head and K the number of classes.
"""

import pytest

from vitspec.plugin import HOOKS


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.import_plugin(HOOKS)
