"""From a trace to an architecture, a weight map and findings."""
