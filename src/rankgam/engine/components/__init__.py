"""The evidence and the prior variances of each kind of component."""
