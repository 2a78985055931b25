"""What everything else stands on: arrays, types, pytrees, tracing, graphs and expressions."""
