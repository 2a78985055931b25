"""Clustering."""

from pullback.scipy.cluster import vq

__all__ = ["vq"]
