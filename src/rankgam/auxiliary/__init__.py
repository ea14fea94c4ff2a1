"""Auxiliary regressions: the error scale, imputation and missingness."""
