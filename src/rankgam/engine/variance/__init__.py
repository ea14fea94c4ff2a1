"""Variances of the scores, of random effects and of the errors."""
