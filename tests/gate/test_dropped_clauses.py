"""Green means judged: only `-k` and the suite's own paths and ids may leave a clause out of a run that exits 0."""

import pytest
from gate_samples import SCALE_BY_WIDTH, check_of, results_in, write_model

OWN_TEST = "import pytest\n@pytest.mark.unit\ndef test_sum():\n    assert 1 + 1 == 2\n"
MODIFY = "import pytest\ndef pytest_collection_modifyitems(items):\n"
GREEN_WHEN_EMPTY = "def pytest_sessionfinish(session):\n    session.exitstatus = 0\n"


@pytest.fixture
def gate(repo, run):
    """Run the suite and the repo's own passing test, on a faulty model unless told otherwise."""
    write_model(repo / "bad.py", SCALE_BY_WIDTH), write_model(repo / "good.py")
    (repo / "tests").mkdir()
    (repo / "tests/test_own.py").write_text(OWN_TEST)

    def gate(*options, addopts="", conftest="", impls=("bad.py",), suite="conformance"):
        (repo / "pyproject.toml").write_text(f"[tool.pytest.ini_options]\naddopts = {addopts!r}\nmarkers = ['unit']\n")
        (repo / "conftest.py").write_text(conftest)
        named = (f"--impl={impl}" for impl in impls)
        done = run("pytest", suite, "tests", *named, "--vit-examples=1", "--vit-json=report.json", *options)
        assert "Traceback" not in done.stdout, done.stdout
        return done

    return gate


@pytest.mark.parametrize(
    ("setup", "reason"),
    [
        ({"addopts": "-m unit"}, "the marker expression `-m unit`"),
        ({"addopts": "-m unit -n2"}, "the marker expression `-m unit`"),
        ({"addopts": "-m unit", "conftest": GREEN_WHEN_EMPTY}, "the marker expression `-m unit`"),
        ({"addopts": "--deselect=conformance"}, "--deselect dropped them"),
        ({"addopts": "--ignore-glob=/*conformance/test_*"}, "kept their file from being collected"),
        ({"addopts": "--setup-only"}, "its tests were never called"),
        (
            {"conftest": MODIFY + "    items[:] = [item for item in items if 'sum' in item.name]"},
            "a hook of a conftest",
        ),
        (
            {"conftest": MODIFY + "    [item.add_marker(pytest.mark.skip('no GPU')) for item in items]"},
            "skipped them (no GPU)",
        ),
        ({"conftest": "def pytest_runtestloop():\n    return True"}, "its tests were never called"),
    ],
)
def test_a_model_that_was_dropped_is_an_error(repo, gate, setup, reason):
    done = gate(**setup)
    assert done.returncode == 1 and "Not judged: 36 of the clauses of bad.py" in done.stdout, done.stdout
    result = results_in(repo / "report.json")["bad.py"]
    assert reason in done.stdout and result["verdict"] == "error" and reason in result["error"]


@pytest.mark.parametrize(
    "setup",
    [
        {"addopts": "--deselect=conformance/test_shape.py::shape.refusal"},
        {"conftest": MODIFY + "    items[:] = [item for item in items if 'refusal' not in item.name]"},
        {"conftest": MODIFY + "    [item.add_marker('skip') for item in items if 'refusal' in item.name]"},
    ],
)
def test_one_dropped_clause_is_enough_even_within_a_k(repo, gate, setup):
    done = gate("-k", "shape", impls=["good.py"], **setup)
    assert done.returncode == 1 and "Not judged: 1 of the clauses of good.py" in done.stdout, done.stdout
    result = results_in(repo / "report.json")["good.py"]
    assert [check_of(result, clause)["status"] for clause in ("shape.output", "shape.refusal")] == [
        "passed",
        "unverified",
    ]


def test_a_run_of_the_last_failures_is_no_pass(repo, gate):
    assert gate().returncode == 1
    write_model(repo / "bad.py")
    done = gate("--lf")
    assert done.returncode == 1 and "33 of the clauses of bad.py, because --lf" in done.stdout, done.stdout


def test_a_conftest_that_ends_the_run_early_does_not_pass(gate):
    done = gate(conftest="import pytest\ndef pytest_sessionstart():\n    pytest.exit('no GPU', returncode=0)")
    assert done.returncode == 1 and "before its models were judged" in done.stdout, done.stdout


def test_an_expected_failure_is_still_a_failure(gate):
    assert gate(conftest=MODIFY + "    [item.add_marker('xfail') for item in items]").returncode == 1


def test_a_k_that_leaves_only_the_repos_own_tests_judges_nothing(gate):
    done = gate("-k", "test_sum")
    assert done.returncode == 5 and "No clause is selected" in done.stdout, done.stdout


@pytest.mark.parametrize(
    ("options", "setup"),
    [
        (["-k", "good and shape.output"], {"addopts": "-m 'not unit'"}),
        (["-k", "good and shape.output", "-n2"], {}),
        ([], {"suite": "conformance/test_shape.py"}),
        ([], {"suite": "conformance/test_shape.py::shape.output[bad.py]"}),
        (["--collect-only"], {}),
        (["--markers"], {}),
    ],
)
def test_what_the_user_narrows_by_name_still_exits_0(gate, options, setup):
    done = gate(*options, impls=["good.py", "bad.py"], **setup)
    assert done.returncode == 0 and "Not judged" not in done.stdout, done.stdout


@pytest.mark.parametrize("option", ["-k", "-m"])
def test_an_expression_that_cannot_be_parsed_is_a_wrong_option(gate, option):
    done = gate(option, "shape and")
    assert done.returncode == 4 and "Wrong expression" in done.stdout, done.stdout
