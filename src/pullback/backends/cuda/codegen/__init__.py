"""Emit scheduled stages as GPU kernels."""
