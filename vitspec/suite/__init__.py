"""The pytest side of the conformance suite. It is loaded only when the suite is asked for."""
