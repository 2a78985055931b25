"""`Rotation` and `Slerp`, against SciPy's."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial import transform as scipy_transform
from table.case import floats

import pullback.numpy as jnp
from pullback import jacrev, jit, random, vmap
from pullback.scipy.spatial.transform import Rotation, Slerp

QUATS = floats(12, 4, dtype=np.float64)
ORDERS = ["".join(s) for s in itertools.product("xyz", repeat=3) if s[0] != s[1] != s[2]]
OPERATIONS = [
    lambda R, r: r.as_matrix(),
    lambda R, r: r.as_rotvec(degrees=True),
    lambda R, r: r.as_mrp(),
    lambda R, r: r.as_quat(canonical=True, scalar_first=True),
    lambda R, r: r.magnitude(),
    lambda R, r: r.apply(QUATS[:, 1:], inverse=True),
    lambda R, r: (r[0] * r[1:].inv()).as_quat(),
    lambda R, r: r.mean(abs(QUATS[:, 0])).as_matrix(),
    lambda R, r: R.from_matrix(r.as_matrix()).as_quat(),
    lambda R, r: R.from_mrp(r.as_mrp()).as_quat(),
    lambda R, r: R.from_rotvec(r.as_rotvec() * np.logspace(-9, 0, 12)[:, None]).as_rotvec(),
    lambda R, r: R.concatenate([r[0], r[3:5]]).as_quat(),
    lambda R, r: R.from_euler("ZX", QUATS[:, :2], degrees=True).as_quat(),
]


@pytest.mark.parametrize("operation", OPERATIONS)
def test_rotation_operations_match_scipy(operation):
    expected = operation(scipy_transform.Rotation, scipy_transform.Rotation.from_quat(QUATS))
    assert_allclose(operation(Rotation, Rotation.from_quat(QUATS)), expected, 1e-10, 1e-14)


@pytest.mark.filterwarnings("ignore:Gimbal lock")
@pytest.mark.parametrize("seq", ORDERS + [order.upper() for order in ORDERS])
def test_euler_angles_match_scipy_including_gimbal_lock(seq):
    singular_angles = [0, np.pi] if seq[0] == seq[2] else [-np.pi / 2, np.pi / 2]
    angles = np.array([[0.3, middle, 0.9] for middle in singular_angles] + [*QUATS[:, :3]])
    expected, actual = (
        scipy_transform.Rotation.from_euler(seq, angles),
        Rotation.from_euler(seq, angles),
    )
    assert_allclose(actual.as_quat(), expected.as_quat(), atol=1e-12)
    assert_allclose(actual.as_euler(seq), expected.as_euler(seq), atol=1e-12)


def test_rotation_supports_jit_and_vmap():
    r = Rotation.random(random.key(0), 5)
    products = jit(vmap(lambda r: r * r.inv()))(r)
    assert_allclose(products.as_quat(), Rotation.identity(5).as_quat(), atol=1e-6)
    assert len(products) == 5 and all(rotation.single for rotation in products)


def test_rotvec_is_differentiable_at_zero():
    round_trip = lambda v: Rotation.from_rotvec(v).as_rotvec()
    assert_allclose(jacrev(round_trip)(jnp.zeros(3)), np.eye(3))


def test_slerp_matches_scipy():
    times, query_times = np.array([0.0, 1, 3]), np.array([0, 0.4, 1, 2.5, 3])
    expected = scipy_transform.Slerp(times, scipy_transform.Rotation.from_quat(QUATS[:3]))(
        query_times
    )
    actual = Slerp.init(times, Rotation.from_quat(QUATS[:3]))(query_times)
    assert_allclose(actual.as_matrix(), expected.as_matrix(), atol=1e-12)


@pytest.mark.parametrize("seq", ["xxy", "xYz", "abc", ""])
def test_invalid_axis_sequence_raises(seq):
    with pytest.raises(ValueError, match="xyz for fixed axes"):
        Rotation.from_euler(seq, jnp.zeros(3))
