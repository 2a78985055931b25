"""Tests of the CUDA backend. Each runs on a GPU if there is one, and many on a simulator too."""
