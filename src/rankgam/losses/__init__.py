"""Rank losses, their score functions, and the adaptive choice among them."""
