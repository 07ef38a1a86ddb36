"""Find a call under which a built model runs: another layout, one of its parts, or tokens for a layer."""
