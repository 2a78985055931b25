"""A user's primitive is compiled with the lowering of its platform."""

import pytest

import pullback as pb
import pullback.numpy as jnp
from pullback.extend import core, lowering


@pytest.mark.parametrize("platform", ["cuda", "gpu"])
def test_each_platform_has_its_own_lowering(device, platform):
    scale = core.Primitive("scale")
    scale.def_abstract_eval(lambda x: x)
    lowering.register_lowering(scale, lowering.lower_fun(lambda x: 2 * x, False))
    lowering.register_lowering(scale, lowering.lower_fun(lambda x: 3 * x, False), platform)
    function, x = pb.jit(scale.bind), jnp.arange(3.0)
    assert function(x).tolist() == [0, 2, 4]
    assert function(pb.device_put(x, device)).tolist() == [0, 3, 6]
