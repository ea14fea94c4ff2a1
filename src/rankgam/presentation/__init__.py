"""The summary, plots, report and exported equations: views of a model's public tables."""
