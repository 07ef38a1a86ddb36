"""Run each implementation in a process of its own, which the parent holds to the limits."""
