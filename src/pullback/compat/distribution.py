"""The package metadata of the facades, from which libraries read JAX's version."""

import os
from importlib.metadata import Distribution
from pathlib import Path

from pullback.compat import version


class FacadeDistribution(Distribution):
    """A distribution that has only a name and a version."""

    def __init__(self, package_name: str) -> None:
        self.package_name = package_name

    def read_text(self, filename: str) -> str | None:
        metadata = f"Name: {self.package_name}\nVersion: {version.__version__}\n"
        return metadata if filename == "METADATA" else None

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path
