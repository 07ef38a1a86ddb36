"""Run one model at one size, and return what was measured. The rules are in conformance/."""
