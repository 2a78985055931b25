"""Random float32 programs on ill-conditioned data, checked against the accuracy contract."""
