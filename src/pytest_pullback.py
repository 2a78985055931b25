"""A pytest plugin that removes pullback's own frames from the tracebacks of failed tests.

It is outside the package so that pytest, which loads it on every run, does not import pullback.
"""

import sys
from typing import Any

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_makereport(call: pytest.CallInfo[Any]) -> None:
    if call.excinfo and (tracebacks := sys.modules.get("pullback.core.tracebacks")):
        tracebacks.filter_traceback(call.excinfo.value)
        call.excinfo = pytest.ExceptionInfo.from_exception(call.excinfo.value)
