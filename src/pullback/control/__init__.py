"""Higher-order primitives: calls, loops, branches and custom derivatives."""
