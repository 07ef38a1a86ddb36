"""From a trace to a sequence of parts, each with what was measured of it and where its weights lie."""
