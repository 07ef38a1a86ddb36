"""Hold each test model's report, lock, constructor calls and diff to what a frozen commit gave for it.

    python -m tests.frozen [PATTERN ...] [--every N] [--jobs N]

A pattern is a regular expression for the names of cases, such as `^fault/rotary`; `--list` shows the names. This
is the judge for changes that must change no verdict. The models are taken from the frozen commit too, so that editing
a test moves no line. All the cases take about a quarter of an hour on two cores.
"""

import argparse
import json
import lzma
import math
import multiprocessing
import os
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

FROZEN_COMMIT = "d5283c1"
HERE = Path(__file__).parent
ROOT = HERE.parents[1]
STORED = HERE / "reports.json.xz"
ROUNDING = 1e-11  # errors below this come from the order of sums, and say nothing
MOST_DIFFERENCES = 6
CASES = {}


def differences(old, new, path=""):
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from differences(old.get(key, "<absent>"), new.get(key, "<absent>"), f"{path}.{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for number, (before, after) in enumerate(zip(old, new, strict=True)):
            label = before.get("id", number) if isinstance(before, dict) else number
            yield from differences(before, after, f"{path}[{label}]")
    elif isinstance(old, float) and isinstance(new, float):
        if not math.isclose(old, new, rel_tol=1e-7, abs_tol=ROUNDING):
            yield f"{path}: {old} -> {new}"
    elif without_rounding(old) != without_rounding(new):
        yield f"{path}:\n      - {str(old)[:500]}\n      + {str(new)[:500]}"


def without_rounding(value):
    return re.sub(r"\b\d(\.\d+)?e-1[2-9]\b", "0", value) if isinstance(value, str) else value


def record(name):
    try:
        seen = CASES[name]()
    except Exception as error:
        seen = {"raised": f"{type(error).__name__}: {error}"}
    text = json.dumps(seen, default=str).replace(os.getcwd(), ".").replace(str(ROOT), "ROOT")
    text = re.sub(r'[^\s"(]*/site-packages/', "", text)
    return name, json.loads(re.sub(r"0x[0-9a-f]{6,}", "0x", text))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=[""])
    parser.add_argument("--every", type=int, default=1, help="run only every Nth of the cases that match")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--list", action="store_true")
    parser.add_argument("--write", action="store_true", help="store what these cases give now")
    options = parser.parse_args()

    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", FROZEN_COMMIT, "tests"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        os.chdir(folder)
        sys.modules["tests"].__path__ = [str(Path(folder, "tests"))]
        defined = runpy.run_path(str(HERE / "cases.py"))
        CASES.update(defined["all_cases"]())
        names = [name for name in CASES if any(re.search(pattern, name) for pattern in options.patterns)]
        names = names[:: options.every]
        if options.list:
            print(*names, sep="\n")
            return 0

        defined["warm_up"]()
        stored = json.loads(lzma.decompress(STORED.read_bytes())) if STORED.exists() else {}
        changed = 0
        # Each case gets a fresh fork, so that it gives the same whichever cases ran before it.
        with multiprocessing.get_context("fork").Pool(options.jobs, maxtasksperchild=1) as pool:
            for name, seen in pool.imap_unordered(record, names):
                if options.write:
                    stored[name] = seen
                    print(name, seen.get("raised", ""), flush=True)
                elif found := list(differences(stored[name], seen)):
                    changed += 1
                    print(f"{name}: {len(found)} changed", *found[:MOST_DIFFERENCES], sep="\n   ", flush=True)

    if options.write:
        STORED.write_bytes(lzma.compress(json.dumps(dict(sorted(stored.items()))).encode()))
    print(f"{len(names)} cases, {changed} changed")
    return 1 if changed else 0


sys.exit(main())
