"""Winograd's minimal filtering: a three-tap window gives two results from four products, not six.

Along two axes that is 16 products for 36. The image and the filter are each taken to those *points*
once, and the sum over channels is then one matrix product for each point.

The transforms mix the inputs of a window, so the error bound is normwise: an input whose tap is
zero still perturbs the result. It is therefore used only if `Contract.reduced_precision` is set.
"""
