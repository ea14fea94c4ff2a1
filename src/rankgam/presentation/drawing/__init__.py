"""One module for each kind of plot. Each draws on the matplotlib axes that it is given."""
