"""The functions of `lax` that take functions, or that need a named axis."""

CASES = []

_COLLECTIVES = """all_gather all_to_all axis_index axis_size pbroadcast pmax pmean pmin ppermute
pshuffle psum psum_scatter pswapaxes"""
TESTED_ELSEWHERE = {
    **{f"lax.{name}": "test_collectives.py" for name in _COLLECTIVES.split()},
    "lax.pcast": "mpi/jax_comparison.py",
    "lax.custom_linear_solve": "test_implicit.py",
    "lax.custom_root": "test_implicit.py",
}
