"""Sparsity detection, coloring and compressed evaluation of Jacobians."""
