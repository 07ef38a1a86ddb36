"""Find the class, factory or built model that `--impl` names."""
