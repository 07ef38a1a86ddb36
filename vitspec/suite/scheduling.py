"""Under pytest-xdist, give each model to one worker: the next one that is free."""

from typing import Any

from xdist.scheduler import LoadScopeScheduling

from vitspec.suite.nodes import impl_of


class ModelScheduling(LoadScopeScheduling):
    def _split_scope(self, nodeid: str) -> str:
        return impl_of(nodeid) or nodeid

    def remove_node(self, node: Any) -> str | None:
        # A model that killed its worker would kill each replacement too, until xdist gave up on the whole run.
        workload = self.assigned_work[node]
        unfinished = []
        for tests in workload.values():
            unfinished += [test for test, done in tests.items() if not done]
        if unfinished:
            del workload[self._split_scope(unfinished[0])]
        super().remove_node(node)
        return unfinished[0] if unfinished else None
