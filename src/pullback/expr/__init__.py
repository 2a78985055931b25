"""Scalar and index expressions."""
