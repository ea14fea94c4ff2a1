"""Rare rows that a uniform subsample misses, and steps from an inaccurate Gram matrix."""

import functools

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import rare_patterns
from designs import draw_table
from hypothesis import given
from hypothesis import strategies as st
from sampled_fits import fit_with_threshold, run_sampling_trial
from scipy.integrate import quad

import rankgam
from rankgam.design.rows.column_statistics import ExtremeValues
from rankgam.design.rows.distribution import Distribution
from rankgam.design.rows.gram import GramCache
from rankgam.design.terms.knots import EXACT_TAIL_VALUES
from rankgam.engine.solvers import steps
from rankgam.losses.functions import CANDIDATE_LOSSES, NAMED_LOSSES

pytestmark = pytest.mark.filterwarnings("ignore::rankgam.ExtrapolationWarning")


EXPECTED_METRICS = {
    rare_patterns.run_sparse_trial: {"correct", "covered"},
    rare_patterns.run_outlying_level_trial: {"correct", "covered", "estimate_ratio"},
    rare_patterns.run_near_duplicate_trial: {"correct"},
    rare_patterns.run_noisy_group_trial: {"correct", "covered", "prediction_coverage"},
    rare_patterns.run_spike_trial: {"correct", "covered", "estimate_ratio"},
    rare_patterns.run_heteroscedastic_levels_trial: {"correct", "covered"},
}


@functools.cache
def run_trials(title):
    trial, *arguments = rare_patterns.CASES[title]
    return pd.DataFrame(trial(*arguments, seed) for seed in range(2000, 2005))


def test_rare_row_intervals_have_nominal_coverage():
    """Under 95% coverage, fewer than 62 of these 70 intervals cover with probability 0.008."""
    covered = pd.concat(map(run_trials, rare_patterns.CASES)).covered.dropna()
    assert len(covered) == 70
    assert covered.sum() >= 62


@pytest.mark.parametrize("title", rare_patterns.CASES)
def test_rare_pattern_metrics_are_in_range(title):
    means = run_trials(title).mean()
    assert set(means.index) == EXPECTED_METRICS[rare_patterns.CASES[title][0]]
    ranges = {
        "correct": (1, 1),
        "covered": (0.8, 1),
        "estimate_ratio": (0.93, 1.07),
        "prediction_coverage": (0.83, 0.97),
    }
    for metric, value in means.items():
        assert ranges[metric][0] <= value <= ranges[metric][1], metric


@pytest.mark.parametrize(
    ("on_dask", "seeds"), [(False, range(2000, 2030)), (True, range(2030, 2034))]
)
def test_sampled_fit_matches_exact_fit(on_dask, seeds):
    trials = pd.DataFrame(run_sampling_trial(12_000, 4000, on_dask, seed) for seed in seeds)
    assert not trials.term_missed.any()
    assert trials.converged.all()
    assert (~trials.same_structure).sum() <= 1
    assert np.log(trials.error_ratio).mean() < 0.15


@pytest.mark.parametrize("max_alias_columns", [2, 3000])
def test_aliasing_is_verified_on_all_rows(rng, max_alias_columns, monkeypatch):
    monkeypatch.setattr("rankgam.engine.problem.aliasing.MAX_ALIAS_COLUMNS", max_alias_columns)
    a, b, noise = rng.standard_normal((3, 60_000))
    table = pd.DataFrame({"a": a, "copy": 1 - 2 * a, "nearly": a, "b": b, "y": b + noise})
    table.loc[[5, 50_000], "nearly"] = [1, -1]
    labels = rankgam.fit(table, "y").structure
    assert labels == {"a": "zero", "copy": "aliased", "nearly": "zero", "b": "linear"}


def test_copy_differing_only_in_outliers_is_not_aliased(table):
    table["near_copy"] = table.null.mask(table.index < 2, 500)
    assert rankgam.fit(table, "y").structure["near_copy"] == "zero"


def test_rare_indicator_is_estimated(rng):
    table = pd.DataFrame({"flag": np.arange(90_000) % 9000 == 0, "y": np.arange(90_000) % 2})
    model = rankgam.fit(table.assign(flag=1.0 * table.flag, y=table.y + 9 * table.flag), "y")
    assert model.coefficients().estimate["flag"] == pytest.approx(8.5, abs=0.5)


@pytest.mark.parametrize("threshold", [100, 1000])
@pytest.mark.parametrize("nullable_dtype", [float, "Int64"])
def test_cluster_id_hashes_are_independent_of_partition_dtype(table, threshold, nullable_dtype):
    table["id"] = table.index % 10 - 3
    partitions = [table[:150].astype({"id": "int32"}), table[150:].astype({"id": nullable_dtype})]
    partitions[1].loc[200, "id"] = None
    frame = dd.from_map(
        lambda k: partitions[k], range(2), meta=partitions[0][:0], enforce_metadata=False
    )
    assert fit_with_threshold(frame, {"cluster": "id"}, threshold).facts.clusters == 10


@given(st.integers(0, 10**6), st.sampled_from([0, 1, 2, 9]), st.sampled_from([0.02, 0.5, 1]))
def test_extreme_values_are_exact_for_any_partitioning(seed, digits, nonzero_fraction):
    rng = np.random.default_rng(seed)
    values = (rng.standard_t(3, 9000) * (rng.random(9000) < nonzero_fraction)).round(digits)
    weights, split_index = rng.random(9000), rng.integers(9000)
    extremes = ExtremeValues.from_values(
        values[:split_index], weights[:split_index]
    ) + ExtremeValues.from_values(values[split_index:], weights[split_index:])
    weight_sums = pd.Series(weights).groupby(values).sum()
    weight_sums = weight_sums.drop(weight_sums.index[EXACT_TAIL_VALUES:-EXACT_TAIL_VALUES])
    np.testing.assert_array_equal(extremes.values, weight_sums.index)
    np.testing.assert_allclose(extremes.weights, weight_sums)


@pytest.mark.parametrize(
    "loss", [*CANDIDATE_LOSSES[::3], NAMED_LOSSES["squared"]], ids=lambda loss: loss.name
)
@pytest.mark.filterwarnings("ignore::scipy.integrate.IntegrationWarning")
def test_loss_change_equals_integral_of_scores(rng, loss):
    scores = loss.build_score_function(
        Distribution.from_unsorted(rng.standard_t(3, 300), np.ones(300)), 0.3, 1.0
    )
    for start, step in [(0.3, 1e-3), (1.0, 2.5), (-4.0, -9.0), (-40.0, 30.0), (1e12, 0.5)]:
        new_scores, loss_change = scores.evaluate_step(
            np.array([start]), np.array([step]), np.array([2.0])
        )
        integral = quad(
            lambda t, residual=start: scores(np.array([residual - t]))[0], 0, step, limit=200
        )[0]
        assert new_scores == pytest.approx(scores(np.array([start - step])))
        assert loss_change == pytest.approx(-2 * integral, rel=2e-3)


@pytest.fixture
def inaccurate_gram(monkeypatch):
    """Patch Z'Z to understate the information of the third term by a factor of about 1000."""
    compute_gram = GramCache.compute_gram

    def compute_scaled_gram(self, design, sample):
        scales = np.ones(design.size)
        scales[design.spans.get(2, slice(0))] = 0.03
        return compute_gram(self, design, sample) * scales * scales[:, None]

    monkeypatch.setattr(GramCache, "compute_gram", compute_scaled_gram)


@pytest.mark.usefixtures("inaccurate_gram")
def test_inaccurate_gram_matrix_does_not_bias_other_terms():
    model = rankgam.fit(draw_table("B", 30_000)[["x1", "x2", "x9", "x3", "y"]], "y")
    assert model.converged
    assert model.contrast("x1", 0, 1).estimate == pytest.approx(3, abs=0.15)
    assert model.terms().effect_size["x9"] < 0.05


@pytest.mark.usefixtures("inaccurate_gram")
def test_accepted_steps_never_increase_loss(monkeypatch):
    minimise_bfgs, loss_changes = steps.minimise_bfgs, []

    def minimise_and_record(function, start, *arguments):
        solution, converged = minimise_bfgs(function, start, *arguments)
        loss_changes.append(function(start, solution - start)[1])
        return solution, converged

    monkeypatch.setattr(steps, "minimise_bfgs", minimise_and_record)
    rankgam.fit(draw_table("B", 30_000), "y")
    assert min(loss_changes) < 0 >= max(loss_changes)


@pytest.mark.parametrize("seed", [1055, 1087])
def test_step_that_cancels_on_subsample_still_exceeds_trust_region(seed):
    assert rare_patterns.run_near_duplicate_trial(200_000, seed)["correct"]
