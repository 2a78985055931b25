"""Run a region of the graph one tile at a time, so that its intermediate values stay in cache.

A region is a connected subgraph that is parallel along one axis, such as the batch, rows or heads.
It becomes one `Tiles` node, whose body is compiled like any graph. A reduction along that axis
produces a partial result per tile, and these are combined afterwards. Tile sizes depend only on
shapes, so results are bitwise reproducible.
"""
