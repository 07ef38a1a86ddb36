"""Measure vitspec's speed and memory beside their baselines. Run: python -m tests.benchmarks [NAME ...]"""

import argparse
import platform
from importlib.metadata import version

from . import libraries, model_scale, reference_speed, suite_speed
from .measuring import cores

BENCHMARKS = {
    "suite": suite_speed.suite,
    "worker": suite_speed.worker,
    "built": model_scale.built,
    "convert": model_scale.convert,
    "cores": model_scale.matching,
    "growth": model_scale.growth,
    "reference": reference_speed.against_timm,
    "plugin": suite_speed.plugin,
    "sweep": libraries.sweep,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)}; by default, all")
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"no benchmark is called {', '.join(unknown)}")
    print(f"{cores()} {platform.machine()} cores, Python {platform.python_version()}, torch {version('torch')}\n")
    print("| work; baseline | measured | baseline | ratio | target |\n| --- | --- | --- | --- | --- |")
    for name in names:
        for row in BENCHMARKS[name]():
            print(row, flush=True)
