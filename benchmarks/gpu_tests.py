"""Running tests/gpu for `gpu_check.py`, in several processes at once."""

import re
import time

from children import Child

_PYTEST = ["-m", "pytest", "-p", "no:cacheprovider", "--color=no"]
_OUTCOME = re.compile(r"^(tests/gpu/.*?) (PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS)\b", re.MULTILINE)


def collect_tests(report, deadline):
    """Return the tests' names, and enter each in the report as not run."""
    child = Child([*_PYTEST, "--collect-only", "-q", "tests/gpu"], {}, report.log("tests.collect"))
    try:
        while child.status is None and time.monotonic() < deadline:
            time.sleep(0.2)
    finally:
        child.kill()
    if child.status != 0:
        report.failed("collecting the tests", child.last_words())
    tests = [line for line in child.log.read_text().splitlines() if re.match(r"tests/gpu/\S+::", line)]
    report.tests.update(dict.fromkeys(tests, "not run"))
    return tests


class TestShard:
    """Some of the tests. Outcomes are read from the log, so those before a crash or a hang are kept."""

    def __init__(self, number, tests, report):
        self.number, self.tests, self.report = number, tests, report

    def start(self):
        self.child = Child([*_PYTEST, "-v", "--tb=short", *self.tests], {}, self.report.log(f"tests.{self.number}"))

    def finish(self):
        self.child.kill()
        outcomes = _OUTCOME.findall(self.child.log.read_text(errors="replace"))
        self.report.tested({test: outcome.lower() for test, outcome in outcomes}, self.child.log)
