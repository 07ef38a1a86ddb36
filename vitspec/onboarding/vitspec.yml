# Save as .github/workflows/vitspec.yml, and list your models under [tool.vitspec] in pyproject.toml.
name: vitspec

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  # Change this to the git URL that you got vitspec from, with a tag or commit after the @.
  VITSPEC_SOURCE: git+https://example.com/vitspec.git@main

jobs:
  conformance:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # The dot brings in what your model imports; -r requirements.txt does as well.
      - run: pip install . "vitspec @ $VITSPEC_SOURCE"
      - run: vitspec check --html vitspec.html --json vitspec.json
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: vitspec-report
          path: |
            vitspec.html
            vitspec.json
