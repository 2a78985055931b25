"""Lowering of graphs to the stage IR: materialization, fusion and buffer assignment."""
