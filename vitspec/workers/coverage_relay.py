"""Measure coverage in a worker, and add it to the parent's: a worker is killed, so it never saves any itself."""

import sys
from typing import Any


def running_coverage() -> Any:
    """The measurement in progress, whether `coverage run` or pytest-cov began it; None if there is none."""
    coverage = getattr(sys.modules.get("coverage"), "Coverage", None)
    return coverage.current() if coverage else None


def begin(config: Any) -> None:
    """In memory, since the data file is the parent's."""
    from coverage import Coverage

    while inherited := running_coverage():
        inherited.stop()
    measurement = Coverage(data_file=None, config_file=False)
    measurement.config = config
    measurement.start()


def measured() -> bytes | None:
    measurement = running_coverage()
    return measurement.get_data().dumps() if measurement else None


def merge(lines: bytes | None) -> None:
    if lines is None or (measurement := running_coverage()) is None:
        return
    from coverage import CoverageData

    # The model was imported and run, only not in this process.
    quiet = measurement.get_option("run:disable_warnings")
    measurement.set_option("run:disable_warnings", [*{*quiet, "module-not-imported", "no-data-collected"}])
    data = CoverageData(no_disk=True)
    data.loads(lines)
    measurement.get_data().update(data)
    data.erase()
