"""Conversion of in-memory tables to typed columns, and resolution of formulas to a `Schema`."""
