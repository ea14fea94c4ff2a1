"""Minimisation of a penalised loss for given terms, and its local quadratic approximation."""
