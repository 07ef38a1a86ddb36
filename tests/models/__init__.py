"""Models that vitspec is tested on. `catalogue` lists them, with what is expected of each."""
