"""Make a module of a notebook, by running those of its statements that its models depend on."""
