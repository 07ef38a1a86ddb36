"""Models of other frameworks, each made a torch module. Nothing that reads or judges a model knows of the folders."""
