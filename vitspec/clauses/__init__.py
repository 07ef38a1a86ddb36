"""Each clause as a plain function, usable without pytest."""
