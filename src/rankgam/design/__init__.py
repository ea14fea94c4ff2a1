"""Bases, penalties, kernels, row sums and sampling."""
