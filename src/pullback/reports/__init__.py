"""Profiling reports, for one compiled function and for a whole script."""

from pullback.reports.explanation import Explanation, explain
from pullback.reports.roofline import Limits, measured_limits

__all__ = ["Explanation", "Limits", "explain", "measured_limits"]
