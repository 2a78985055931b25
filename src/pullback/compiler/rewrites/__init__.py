"""Graph-to-graph rewrite rules, and the driver that applies them."""
