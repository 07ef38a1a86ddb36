"""The specification of the Vision Transformer: a module for each family of clauses, and a test for each clause.

    pytest conformance --impl mypkg.vit

Each test is a Hypothesis test. Its `specimen` is the model under test, built at a drawn size and given drawn weights
and images; a size that fails is shrunk to a small constructor call. Clauses are *must* unless they say *should*.

B is the batch, P the side of a patch, N the number of patches, T = N + prefix tokens, D the width, d the size of a
head and K the number of classes.
"""

import pytest

from vitspec.plugin import HOOKS


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.import_plugin(HOOKS)
