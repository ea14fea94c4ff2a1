"""A monotone effect keeps its direction at a leverage cluster, and across the gap before it."""

import numpy as np
import pandas as pd
import pytest

import rankgam

pytestmark = pytest.mark.filterwarnings("ignore::rankgam.ExtrapolationWarning")

GRID = np.union1d(np.linspace(-30, 30, 601), np.linspace(-8000, 8000, 641))
CLUSTER_ROW_COUNT = 80


def simulate_cluster(
    centre: float, deviation: float, level: float, cluster_slope: float, slope: float = 2.0
) -> pd.DataFrame:
    """Return 400 rows with this `slope` in x, except that a fifth lie about (`centre`, `level`)."""
    x, z, noise = np.random.default_rng(0).standard_normal((3, 400))
    is_member = np.arange(400) < CLUSTER_ROW_COUNT
    y = np.where(is_member, level + cluster_slope * deviation * x, slope * x) + noise
    return pd.DataFrame({"x": np.where(is_member, centre + deviation * x, x), "z": z, "y": y})


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    "cluster",
    [
        pytest.param((999, 0, 0, 0), id="code"),
        pytest.param((9, 0.5, -5, 0), id="wrong level"),
        pytest.param((12, 1, 10, -2), id="wrong slope"),
        pytest.param((5000, 100, 10, -0.01), id="distant"),
        pytest.param((-9, 1, 5, -1), id="lower"),
    ],
)
def test_contradicting_cluster_keeps_direction_and_other_rows_slope(cluster, sign) -> None:
    table = simulate_cluster(*cluster)[["x", "y"]]
    direction = {"increasing" if sign > 0 else "decreasing": ["x"]}
    model = rankgam.fit(table.assign(y=sign * table.y), "y", **direction)
    assert (sign * np.diff(model.predict({"x": GRID})) > -1e-6).all()
    expected = np.polyfit(*table[CLUSTER_ROW_COUNT:].to_numpy().T, 1)[0]
    assert sign * model.contrast("x", 0, 1).estimate == pytest.approx(expected, abs=0.05)
    assert "contradict" in str(model.summary())


def test_interaction_keeps_direction_across_gap() -> None:
    table = simulate_cluster(9, 0.5, 0, 0)
    table["y"] += 0.6 * table.x * np.tanh(table.z)
    model = rankgam.fit(table, "y ~ x * z", increasing=["x"])
    for z in -3, 0, 3:
        assert (np.diff(model.predict({"x": GRID, "z": np.full(len(GRID), z)})) > -1e-6).all()


def test_column_is_zero_if_only_a_contradicting_cluster_has_an_effect() -> None:
    table = simulate_cluster(9, 0.5, -5, 0, slope=0)
    assert rankgam.fit(table, "y", increasing=["x"]).structure["x"] == "zero"


def test_cluster_in_required_direction_is_predicted_without_other_effect() -> None:
    model = rankgam.fit(simulate_cluster(9, 0.5, 5, 0, slope=0), "y", increasing=["x"])
    assert model.predict({"x": [0, 9], "z": [0, 0]}) == pytest.approx([0, 5], abs=0.3)
