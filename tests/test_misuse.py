"""A seeded sample of the invalid calls in `table.misuse`."""

import zlib

import pytest
from table.misuse import find_defect, generate_invalid_calls
from table.test_table import CASE_MODULES


@pytest.mark.parametrize("subject", [file.__name__.rpartition(".")[2] for file in CASE_MODULES])
def test_invalid_call_raises_library_error(subject):
    """Run 1 call in 4, and compare 1 in 40 with JAX, which is slow."""
    failures = {}
    for description, case in generate_invalid_calls(f"^{subject}-"):
        bucket = zlib.crc32(description.encode()) % 40
        if bucket < 10 and (failure := find_defect(description, case, ask_jax=bucket == 0)):
            failures[description] = failure
    assert failures == {}
