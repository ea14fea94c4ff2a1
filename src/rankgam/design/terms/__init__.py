"""Model terms: their bases and penalties, and the priors of random effects."""
