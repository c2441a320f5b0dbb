"""Runs one group of CPython's tests, and prints each outcome in a form that can be compared."""

import re
import sys
import unittest

# Modules, and a pattern that the test's name must contain.
GROUPS = {
    "udp": (["test_socket"], r"UDP(?!LITE)"),
    "rds": (["test_socket"], r"RDSTest"),
    "selectors": (["test_selectors", "test_epoll"], r""),
    "asyncio": (
        [f"test_asyncio.test_{name}" for name in ("events", "base_events", "selector_events", "sock_lowlevel")],
        r"(?i)datagram|recvfrom|sendto",
    ),
}


def flatten(suite):
    for test in suite:
        yield from flatten(test) if isinstance(test, unittest.TestSuite) else [test]


modules, pattern = GROUPS[sys.argv[1]]
everything = unittest.defaultTestLoader.loadTestsFromNames(f"test.{module}" for module in modules)
tests = [test for test in flatten(everything) if re.search(pattern, test.id())]
outcomes = {test.id(): "passed" for test in tests}
result = unittest.TextTestRunner().run(unittest.TestSuite(tests))
for outcome in ("skipped", "failures", "errors"):
    outcomes.update({test.id(): outcome for test, _ in getattr(result, outcome)})
for name, outcome in outcomes.items():
    print(name, outcome)
passed = list(outcomes.values()).count("passed")
print(f"passed={passed} other={len(outcomes) - passed}")
