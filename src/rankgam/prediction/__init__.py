"""Predictions and the public tables, computed from frozen `Results` without Numba."""
