"""The fitted model without its summary, plots and file, which are built on top of it."""

from rankgam.prediction.fitted_predictions import PredictionMethods
from rankgam.prediction.fitted_tables import TableMethods


class FittedModel(PredictionMethods, TableMethods):
    """Frozen results, with all the predictions and tables that follow from them."""
