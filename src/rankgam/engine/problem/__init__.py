"""Construction of a `Problem` from a table: response units, terms, aliases and encoded rows."""
