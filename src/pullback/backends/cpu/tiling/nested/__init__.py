"""Tile a large intermediate along both its rows and its columns, so that it is never stored.

Attention scores, logits and pairwise distances are computed from much smaller operands, and only
reduced. Such *pairwise* values are evaluated one block at a time:

    for each task, in parallel:           # A batch element and a group of row tiles
        for each row tile:
            for each phase:               # One per dependent reduction: max, then sum, ...
                for each column block that the mask does not exclude:
                    evaluate the block, and accumulate this phase's reductions

A value that several phases read is kept for one row tile. A reduction that must wait for all rows,
as in a backward pass, forms a later region, which computes the pairwise values again.
"""
