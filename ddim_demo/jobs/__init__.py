"""Immutable descriptions of computations, and the trajectories they produce. See `base.py`."""
