"""The published estimator: a rank loss with two SCAD penalties."""
