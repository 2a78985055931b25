"""The versions and devices that a bug report should state."""

import platform
import sys
from importlib.metadata import PackageNotFoundError, version

from pullback.placement import devices
from pullback.runtime.state import get_num_threads
from pullback.transforms.jit import jit


def _get_version(package_name: str) -> str:
    try:
        return version(package_name)
    except PackageNotFoundError:
        return "not installed as a package"


def print_environment_info(return_string: bool = False) -> str | None:
    """Print the versions, platform and devices, or return that text if `return_string`."""
    fields = {name: _get_version(name) for name in ("pullback", "numpy", "scipy", "llvmlite")}
    if (jax := sys.modules.get("jax")) and jax.jit is jit:
        fields |= dict.fromkeys(("jax", "jaxlib"), f"{jax.__version__} (provided by pullback)")
    fields |= {"python": platform.python_version(), "platform": platform.platform()}
    fields |= {"devices": str(devices()), "threads": str(get_num_threads())}
    text = "\n".join(f"{name + ':':7} {value}" for name, value in fields.items())
    if return_string:
        return text
    print(text)
    return None
