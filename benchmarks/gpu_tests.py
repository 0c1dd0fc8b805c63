"""Running tests/gpu for `gpu_check.py`, in several processes at once."""

import os
import re
import time

from children import Child

_PYTEST = ["-m", "pytest", "-p", "no:cacheprovider", "--color=no"]
_NOT_RUN = "not run"
_OUTCOME = re.compile(r"^(tests/gpu/.*?) (PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS)\b", re.MULTILINE)


def collect_tests(report, deadline):
    """Enter each test in the report, as not run."""
    child = Child([*_PYTEST, "--collect-only", "-q", "tests/gpu"], {}, report.log("tests.collect"))
    try:
        while child.status is None and time.monotonic() < deadline:
            time.sleep(0.2)
    finally:
        child.kill()
    if child.status != 0:
        report.failed("collecting the tests", child.last_words())
    tests = [line for line in child.log.read_text().splitlines() if re.match(r"tests/gpu/\S+::", line)]
    report.tests.update(dict.fromkeys(tests, _NOT_RUN))


def unfinished_tests(report, name):
    """Deal the tests that have no outcome yet into shards, for half of the cores."""
    tests = [test for test, outcome in report.tests.items() if outcome == _NOT_RUN]
    count = min(len(tests), max(1, os.cpu_count() // 2))
    return [Shard(f"{name}.{number}", tests[number::count], report) for number in range(count)]


class Shard:
    """Some of the tests. Outcomes are read from the log, so those before a crash or a hang are kept."""

    def __init__(self, name, tests, report):
        self.name, self.tests, self.report = name, tests, report

    def start(self):
        self.child = Child([*_PYTEST, "-v", "--tb=short", "-rA", *self.tests], {}, self.report.log(self.name))

    def finish(self):
        self.child.kill()
        outcomes = _OUTCOME.findall(self.child.log.read_text(errors="replace"))
        self.report.tested({test: outcome.lower() for test, outcome in outcomes}, self.child.log)
