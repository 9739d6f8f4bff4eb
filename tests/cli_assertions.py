"""Assertions on the (exit code, stdout, stderr) tuple that the `run_cli` fixture returns."""

import csv
import io


def assert_success(cli_result):
    """Assert that the exit code is 0, and return stdout."""
    exit_code, stdout, stderr = cli_result
    assert exit_code == 0, stderr
    return stdout


def assert_failure(cli_result, expected_code=1):
    """Assert that the exit code is `expected_code`, and return stderr."""
    exit_code, _, stderr = cli_result
    assert exit_code == expected_code, stderr
    return stderr


def parse_predictions(cli_result):
    """Assert that `predict` succeeded, and return the rows of its CSV as dicts."""
    return list(csv.DictReader(io.StringIO(assert_success(cli_result))))


def assert_single_line_error(cli_result, *expected_fragments):
    """Assert exit code 1, an empty stdout, and one line on stderr that contains all of `expected_fragments`."""
    exit_code, stdout, stderr = cli_result
    assert exit_code == 1, stderr
    assert stdout == ""
    assert stderr.count("\n") == 1, stderr
    for fragment in expected_fragments:
        assert fragment in stderr
