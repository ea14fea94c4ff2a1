"""The only code that iterates over all rows: kernels, and sums that merge across chunks."""
