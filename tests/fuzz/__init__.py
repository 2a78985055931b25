"""Random programs, compiled and compared with NumPy. Run `python -m fuzz --help` in `tests`."""
