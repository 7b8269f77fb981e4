import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
SAMPLE = "tests/examples/typed_sample.py"


def test_mypy_passes_right_calls_and_the_examples_and_catches_each_wrong_call_on_its_line():
    command = [sys.executable, "-m", "mypy", "--strict", "--output=json", SAMPLE, "examples"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    reports = [json.loads(line) for line in done.stdout.splitlines()]
    errors = [report for report in reports if report["severity"] == "error"]
    lines = enumerate((ROOT / SAMPLE).read_text().splitlines(), 1)
    wrong = {(SAMPLE, number) for number, line in lines if line.endswith("# wrong")}
    assert [error for error in errors if (error["file"], error["line"]) not in wrong] == []
    assert wrong - {(error["file"], error["line"]) for error in errors} == set()
    # A mistake in the sample itself, such as an unknown name, must not count as a caught error.
    assert {error["code"] for error in errors} <= {"arg-type", "call-arg", "call-overload"}
