"""Per-process test programs, launched by `tests/test_distributed.py`."""
