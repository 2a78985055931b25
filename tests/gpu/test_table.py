"""Every public function on a GPU, compared with its result on the CPU."""

import pytest
from table.test_table import CASES, Call, assert_close

import pullback
from pullback.core import settings
from pullback.core.array import as_array

UNSUPPORTED = """
    Eig Hessenberg QR Reflectors Schur Sylvester Tridiagonal
    TridiagonalSolve betainc betainc_inv expn hyp1f1 hyp2f1 igamma igamma_inv igammac igammac_inv iv
    jn jv kn loggamma polygamma sph_legendre yn zeta
"""
"""The primitives that raise NotImplementedError on a GPU. QR does so only with pivoting."""


def check_against_cpu(label, device, modes):
    call = Call(CASES[label])
    if call.case.name == "random.multivariate_normal" and "method" in call.case.kwargs:
        pytest.skip("The sample depends on signs of eigenvectors, which each library chooses.")
    needs_x64 = any(x.dtype.name.endswith(("t64", "128")) for x in call.arrays)
    with settings.override(enable_x64=needs_x64):
        expected = call.run_pullback(*map(as_array, call.arrays))
        for mode in modes if call.case.traceable else ["eager"]:
            f = pullback.jit(call.run_pullback) if mode == "jit" else call.run_pullback
            with pullback.default_device(device):
                try:
                    actual = f(*pullback.device_put(call.arrays, device))
                except NotImplementedError as exception:
                    name, _, rest = str(exception).partition(" ")
                    assert rest.startswith("cannot run on a GPU") and name in UNSUPPORTED.split(), (
                        exception
                    )
                    pytest.skip(f"{name} is unsupported on a GPU.")
            assert_close(actual, expected, call.case.tolerance)
            assert all(
                y.device is device for y in actual if isinstance(y, pullback.Array) and y.ndim
            )


@pytest.mark.parametrize("label", CASES)
def test_function_matches_cpu_under_jit(gpu, label):
    check_against_cpu(label, gpu, ["jit"])


@pytest.mark.parametrize("label", list(CASES)[::16])
def test_function_matches_cpu_under_jit_and_eagerly(device, label):
    check_against_cpu(label, device, ["jit", "eager"])
