"""Covariance, tests and the conversion of a fit to `Results`. Nothing here changes the fit."""
