"""Measure coverage in a worker, and add it to the parent's: a worker is killed, so it never saves any itself."""

import sys
from typing import Any


def running_coverage() -> Any:
    """Return the measurement in progress, whether `coverage run` or pytest-cov began it, or None if there is none."""
    coverage = getattr(sys.modules.get("coverage"), "Coverage", None)
    if coverage is None:
        return None
    return coverage.current()


def begin(config: Any) -> None:
    """Replace the measurements that a worker has inherited by one in memory, since the data file is the parent's."""
    from coverage import Coverage

    while inherited := running_coverage():
        inherited.stop()
    measurement = Coverage(data_file=None, config_file=False)
    measurement.config = config
    measurement.start()


def measured() -> bytes | None:
    """Return what this worker has measured so far, in a form that `merge` takes."""
    measurement = running_coverage()
    if measurement is None:
        return None
    return measurement.get_data().dumps()


def merge(lines: bytes | None) -> None:
    """Add what a worker has measured to the measurement of this process."""
    if lines is None:
        return
    measurement = running_coverage()
    if measurement is None:
        return
    from coverage import CoverageData

    # The model was imported and run, only not in this process.
    silenced = set(measurement.get_option("run:disable_warnings")) | {"module-not-imported", "no-data-collected"}
    measurement.set_option("run:disable_warnings", list(silenced))
    data = CoverageData(no_disk=True)
    data.loads(lines)
    measurement.get_data().update(data)
    data.erase()
