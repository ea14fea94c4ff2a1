"""A between-group term that explains the groups' random slopes is found, and is not shrunk."""

import numpy as np
import pandas as pd
import pytest

import rankgam


def simulate_growth(slope_step: float, start_deviation: float, diet_count: int) -> pd.DataFrame:
    """Return 8 visits of 48 subjects, whose mean slope rises by `slope_step` with each diet."""
    rng = np.random.default_rng(0)
    subject, visit = np.divmod(np.arange(384), 8)
    starts = start_deviation * rng.normal(size=48)
    slopes = 5 + slope_step * (np.arange(48) % diet_count) + 3 * rng.normal(size=48)
    return pd.DataFrame(
        {
            "subject": [f"s{index}" for index in subject],
            "diet": np.array(list("abcd"))[subject % diet_count],
            "visit": visit,
            "y": starts[subject] + slopes[subject] * visit + rng.normal(size=384),
        }
    )


@pytest.mark.parametrize("start_deviation", [0.3, 10])
@pytest.mark.parametrize(("slope_step", "diet_count"), [(3, 4), (6, 2)])
def test_new_subject_is_predicted_by_the_mean_line_of_its_diet(
    slope_step: float, diet_count: int, start_deviation: float
) -> None:
    table = simulate_growth(slope_step, start_deviation, diet_count)
    model = rankgam.fit(table, "y")
    # In a balanced design, generalised least squares averages each subject's own line.
    lines = np.polyfit(np.arange(8), table.y.to_numpy().reshape(48, 8).T, 1)
    for visit in 0, 7:
        new_rows = pd.DataFrame({"subject": "new", "diet": table.diet.unique(), "visit": visit})
        expected = np.polyval(lines, visit).reshape(-1, diet_count).mean(axis=0)
        assert np.diff(model.predict(new_rows)) == pytest.approx(np.diff(expected), abs=0.4)


def test_null_diet_is_not_selected() -> None:
    model = rankgam.fit(simulate_growth(0, 0.3, 4), "y")
    assert model.structure["diet"] == "zero"
    assert not model.results.pairs


def test_slope_interaction_is_not_proposed_if_interactions_are_disabled() -> None:
    assert not rankgam.fit(simulate_growth(3, 0.3, 4), "y", interactions=False).results.pairs
