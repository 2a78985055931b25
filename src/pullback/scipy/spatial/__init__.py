"""Geometry in three dimensions."""

from pullback.scipy.spatial import transform

__all__ = ["transform"]
