"""Simulated trials and panels: the bias, coverage and interval width of a forced effect."""

import functools
from dataclasses import dataclass

import numpy as np
import pandas as pd
from dependence import draw_ar1
from designs import create_rng
from scipy.special import expit
from studies import format_percent, run_study, run_trials

import rankgam

DRAW_COUNT = 200
PERIOD_COUNT = 6
LAST_PERIOD = PERIOD_COUNT - 1
AR_COEFFICIENT = 0.6
FLOOR_FRACTION = 0.25
DROPOUT_LOG_ODDS = -2.8  # at the mean response; about 30% of the subjects miss the last period
TREATMENT_SLOPE = 1.0
PANEL_SLOPE = 0.5
FEATURE_TITLES = {
    "slopes": "random slopes",
    "ar1": "AR(1)",
    "dropout": "dropout",
    "floor": "floor",
    "t3": "t(3) errors",
}


@dataclass(frozen=True)
class Cell:
    """A `design`, which is "trial" or "panel", with `features` among those of `FEATURE_TITLES`."""

    design: str
    subject_count: int
    features: tuple[str, ...] = ()

    @property
    def name(self):
        return "-".join([self.design, str(self.subject_count), *self.features])


CELLS = [
    Cell("trial", 12),
    Cell("trial", 12, ("slopes",)),
    Cell("trial", 12, ("ar1", "t3")),
    Cell("trial", 30, ("slopes", "t3")),
    Cell("trial", 30, ("ar1", "dropout")),
    Cell("trial", 30, ("slopes", "floor")),
    Cell("trial", 100, ("slopes", "dropout")),
    Cell("trial", 100, ("ar1", "floor", "t3")),
    Cell("trial", 100, ("slopes", "ar1", "dropout", "floor")),
    Cell("trial", 500, ("floor",)),
    Cell("trial", 500, ("slopes", "ar1", "dropout", "t3")),
    Cell("panel", 12, ("ar1",)),
    Cell("panel", 30, ("slopes", "t3")),
    Cell("panel", 100, ("ar1", "floor")),
    Cell("panel", 100, ("dropout", "t3")),
    Cell("panel", 500, ("slopes", "ar1")),
]


def draw_subject_series(rng, subject_count, coefficient, errors="normal"):
    """Draw an AR(1) series for each subject, as an array of subjects by periods."""
    return np.array(
        [draw_ar1(rng, PERIOD_COUNT, coefficient, errors) for _ in range(subject_count)]
    )


def draw_random_components(rng, cell):
    """Draw the unscaled random intercepts, random slopes and errors of `cell`, by subject."""
    intercepts, slopes = rng.standard_normal((2, cell.subject_count, 1))
    coefficient = AR_COEFFICIENT * ("ar1" in cell.features)
    errors = "t3" if "t3" in cell.features else "normal"
    noise = draw_subject_series(rng, cell.subject_count, coefficient, errors)
    return intercepts, slopes * ("slopes" in cell.features), noise


def build_observed_table(rng, cell, y, **covariates):
    """Return the rows that remain of `y` after the floor and the dropout of `cell`.

    `y` is an array of subjects by periods, and each of `covariates` broadcasts to it. The log odds
    of dropping out rise by 1 for each standard deviation by which the last response is lower.
    """
    if "floor" in cell.features:
        y = np.maximum(y, np.quantile(y, FLOOR_FRACTION))
    is_observed = np.ones(y.shape, dtype=bool)
    if "dropout" in cell.features:
        hazards = expit(DROPOUT_LOG_ODDS - (y[:, :-1] - y.mean()) / y.std())
        is_observed[:, 1:] = np.logical_and.accumulate(rng.random(hazards.shape) > hazards, axis=1)
    columns = {"id": 1 + np.arange(cell.subject_count)[:, None], **covariates, "y": y}
    return pd.DataFrame(
        {name: np.broadcast_to(values, y.shape)[is_observed] for name, values in columns.items()}
    )


def draw_trial_table(rng, cell):
    """Draw two equal arms, of which the control arm has the lower ids."""
    intercepts, slopes, noise = draw_random_components(rng, cell)
    is_treated = np.arange(cell.subject_count)[:, None] >= cell.subject_count // 2
    visit = np.arange(PERIOD_COUNT)
    y = 20 + 5 * intercepts + (0.5 + TREATMENT_SLOPE * is_treated + slopes) * visit + 1.5 * noise
    arm = np.where(is_treated, "treated", "control")
    return build_observed_table(rng, cell, y, arm=arm, visit=visit)


def draw_panel_table(rng, cell):
    """Draw a panel whose covariate x has a correlation of 0.57 with the unit effects."""
    intercepts, slopes, noise = draw_random_components(rng, cell)
    x = 0.7 * intercepts + draw_subject_series(rng, cell.subject_count, AR_COEFFICIENT)
    period = np.arange(PERIOD_COUNT)
    y = 2 * intercepts + 0.2 * period + (PANEL_SLOPE + 0.3 * slopes) * x + noise
    return build_observed_table(rng, cell, y, year=2000 + period, x=x)


# By design: the function that draws a table, the arguments of `contrast`, and its true value.
DESIGNS = {
    "trial": (
        draw_trial_table,
        {"name": "arm", "start": "control", "end": "treated", "given": {"visit": LAST_PERIOD}},
        TREATMENT_SLOPE * LAST_PERIOD,
    ),
    "panel": (draw_panel_table, {"name": "x", "start": -1, "end": 1}, 2 * PANEL_SLOPE),
}


def run_contrast_trial(cell, seed):
    """Fit one draw of `cell`. An exception is printed, and the draw counts as not covered."""
    draw_table, arguments, true_value = DESIGNS[cell.design]
    table = draw_table(create_rng(cell.name, seed), cell)
    try:
        model = rankgam.fit(table, "y", force=[arguments["name"]], n_jobs=1)
        contrast = model.contrast(**arguments)
    except Exception as error:
        print(f"{cell.name} has no interval with seed {seed}: {error!r}", flush=True)
        return {"error": np.nan, "covered": False, "width": np.nan}
    return {
        "error": contrast.estimate - true_value,
        "covered": contrast.lower <= true_value <= contrast.upper,
        "width": contrast.upper - contrast.lower,
    }


def measure_cells(design, settings):
    rows, is_covered = [], []
    for cell in CELLS:
        if cell.design != design or cell.name not in settings.case_names:
            continue
        trials = run_trials(run_contrast_trial, settings.get_seeds(DRAW_COUNT), cell)
        is_covered.extend(trials.covered)
        rows.append(
            {
                "Subjects": str(cell.subject_count),
                "Features": ", ".join(FEATURE_TITLES[name] for name in cell.features) or "none",
                "Bias": f"{trials.error.mean():+.3f} ± {trials.error.sem():.3f}",
                "Standard deviation": f"{trials.error.std():.3f}",
                "Coverage": format_percent(trials.covered),
                "Mean width": f"{trials.width.mean():.3f}",
                "No interval": str(trials.width.isna().sum()),
            }
        )
    if len(rows) > 1:
        rows.append({"Subjects": "All", "Coverage": format_percent(is_covered)})
    return rows


SECTIONS = {
    "trials": functools.partial(measure_cells, "trial"),
    "panels": functools.partial(measure_cells, "panel"),
}

if __name__ == "__main__":
    run_study(__doc__, "panels.md", SECTIONS, [cell.name for cell in CELLS])
