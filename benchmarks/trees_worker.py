"""Fit EBM or LightGBM on request, in their own environment, with the protocol of mgcv_worker.R."""

import sys
import time

import lightgbm
import numpy as np
import pandas as pd
from interpret.glassbox import ExplainableBoostingRegressor


def fit_ebm(x, y):
    """Return the prediction function of a default EBM, re-centred on the median residual."""
    model = ExplainableBoostingRegressor(n_jobs=1).fit(x, y)
    shift = np.median(y - model.predict(x))
    return lambda rows: model.predict(rows) + shift


def fit_lightgbm(x, y):
    """Return the prediction function of the better of an absolute-loss and a squared-loss model.

    A fifth of the rows is held out, for early stopping and for that choice.
    """
    is_held_out = np.arange(len(y)) % 5 == 0
    validation = [(x[is_held_out], y[is_held_out])]
    models = []
    for objective in ("l1", "l2"):
        model = lightgbm.LGBMRegressor(
            objective=objective,
            metric="l1",
            n_estimators=3000,
            learning_rate=0.05,
            n_jobs=1,
            verbose=-1,
        )
        callbacks = [lightgbm.early_stopping(50, verbose=False)]
        model.fit(x[~is_held_out], y[~is_held_out], eval_set=validation, callbacks=callbacks)
        models.append(model)
    return min(models, key=lambda model: model.best_score_["valid_0"]["l1"]).predict


for request in sys.stdin:
    fitter, *paths, result_path = request.rstrip("\n").split("\t")
    train, test = (pd.read_csv(path, keep_default_na=False) for path in paths)
    covariates = pd.concat([train, test]).drop(columns="y")
    covariates = covariates.astype(
        dict.fromkeys(covariates.select_dtypes(exclude="number"), "category")
    )
    start = time.process_time()
    predict = {"ebm": fit_ebm, "lightgbm": fit_lightgbm}[fitter](covariates[: len(train)], train.y)
    seconds = time.process_time() - start
    with open(result_path, "w") as result:
        print(
            seconds,
            "",
            "",
            " ".join(map(str, predict(covariates[len(train) :]))),
            sep="\n",
            file=result,
        )
    print("done", flush=True)
