"""Export of a model's prediction equation as text, SQL or spreadsheet formulas."""
