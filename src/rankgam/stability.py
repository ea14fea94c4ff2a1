"""Bootstrap stability of the selected structure: how often each term gets each label."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from rankgam.data.columns import ColumnKind
from rankgam.data.formula import Variable
from rankgam.data.schema import infer_schema, read_numeric_values
from rankgam.errors import InputError
from rankgam.estimate import estimate_model
from rankgam.options import RuntimeOptions
from rankgam.prediction.overview import get_covariate_labels
from rankgam.results import Results
from rankgam.runtime import open_thread_pool, resolve_thread_count, show_progress

MIN_THREADED_BOOTSTRAP_ROWS = 5000  # smaller fits hold the interpreter lock too much for threads
MIN_BOOTSTRAP_GROUPS = 10  # fewer groups give too few distinct samples when drawn as blocks
BOOTSTRAP_TIME_BLOCKS = 20  # contiguous blocks of a series, which keep its autocorrelation
STABILITY_LABELS = ["zero", "linear", "nonlinear", "factor"]
INTERACTION_FORM_LABELS = {"product": "linear", "slope by level": "linear", "cells": "factor"}


def compute_stability_table(
    results: Results, frame: pd.DataFrame, resample_count: int, seed: int, runtime: RuntimeOptions
) -> pd.DataFrame:
    """Refit `results` on bootstrap samples of `frame`, and tabulate the labels' frequencies.

    A sample that cannot be fitted is left out. If none can, the first error is raised.
    """
    # Duplicated rows would make an ignored column of names look like a factor.
    ignored = [
        effect.column.variable.source for effect in results.effects if effect.label == "ignored"
    ]
    options = replace(
        results.options, exclude=(*results.options.exclude, *ignored), link=results.link.name
    )
    # They would also look like interactions, so only those of the model are candidates.
    names = [effect.column.name for effect in results.effects if effect.label != "ignored"]
    candidates = {
        (names.index(first), names.index(second))
        for first, second in map(results.get_parent_names, results.pairs)
    }
    has_random_effects = _has_random_effects(results)
    if results.facts.rows_duplicated:  # the fit used each once; a resample repeats rows on purpose
        frame = frame[~frame.duplicated(infer_schema(frame, options).get_source_names())]
    blocks = _find_blocks(frame, results)
    failures: list[InputError] = []

    def fit_resample(index: int) -> dict[str, str]:
        sample = _draw_resample(frame, results, blocks, np.random.default_rng([seed, index]))
        try:
            refitted = estimate_model(
                sample,
                options,
                RuntimeOptions(1, False),
                True,
                candidates,
                has_random_effects,
                detect_duplicates=False,
            )
        except InputError as error:
            failures.append(error)
            return {}
        labels = dict.fromkeys(results.get_interactions_by_name(), "zero")
        labels |= _get_interaction_labels(refitted)
        for name, label in get_covariate_labels(refitted).items():
            labels[name] = "zero" if label == "aliased" else label
        return labels

    n_jobs = runtime.n_jobs
    if n_jobs is None and len(frame) < MIN_THREADED_BOOTSTRAP_ROWS:
        n_jobs = 1
    counts = Counter[tuple[str, str]]()
    with (
        open_thread_pool(resolve_thread_count(n_jobs)) as pool,
        show_progress("Resampling", resample_count, runtime.progress) as advance,
    ):
        for labels in (pool.map if pool else map)(fit_resample, range(resample_count)):
            counts.update(labels.items())
            advance()
    if len(failures) == resample_count:
        raise failures[0]
    return _build_frequency_table(results, counts, resample_count - len(failures))


def _build_frequency_table(
    results: Results, counts: Counter[tuple[str, str]], fit_count: int
) -> pd.DataFrame:
    """Return the `counts` of each `(term name, label)` as fractions of `fit_count`.

    The column `stability` is the frequency of a covariate's selected label, or of any nonzero label
    for an interaction.
    """
    labels = get_covariate_labels(results)
    selected = {name: label for name, label in labels.items() if label in STABILITY_LABELS}
    selected_labels = selected | _get_interaction_labels(results)
    frequencies = [
        [counts[name, label] / fit_count for label in STABILITY_LABELS] for name in selected_labels
    ]
    index = pd.Index(list(selected_labels), name="covariate")
    table = pd.DataFrame(frequencies, index=index, columns=STABILITY_LABELS)
    table.insert(0, "label", list(selected_labels.values()))
    table["stability"] = [counts[entry] / fit_count for entry in selected_labels.items()]
    interactions = list(results.get_interactions_by_name())
    table.loc[interactions, "stability"] = 1 - table.loc[interactions, "zero"]
    return table


def _get_interaction_labels(results: Results) -> dict[str, str]:
    return {
        name: INTERACTION_FORM_LABELS.get(interaction.form, "nonlinear")
        for name, interaction in results.get_interactions_by_name().items()
    }


def _has_random_effects(results: Results) -> bool:
    return bool(results.groups or results.facts.series)


def _find_blocks(frame: pd.DataFrame, results: Results) -> list[Any]:
    """Return the row indexes of each resampling block, or an empty list to resample single rows.

    In order of preference, the blocks are the clusters, the groups of a series, the groups of the
    coarsest grouping that has enough of them, or contiguous periods of time.
    """
    grouping_names = [
        results.effects[groups.columns[0]].column.variable.source
        for groups in sorted(results.groups, key=lambda groups: len(groups.keys))
    ]
    series_group_names = [series.within for series in results.facts.series]
    for name in (results.options.cluster, *series_group_names, *grouping_names):
        if name in frame.columns:
            blocks = list(frame.groupby(frame[name], observed=True, dropna=False).indices.values())
            if name == results.options.cluster or len(blocks) >= MIN_BOOTSTRAP_GROUPS:
                return blocks
    for series in results.facts.series:
        if series.time in frame.columns:
            kind: ColumnKind = "date" if series.is_date else "number"
            variable = Variable(series.time, series.time)
            times, _ = read_numeric_values(frame[series.time], variable, kind)
            block_count = min(BOOTSTRAP_TIME_BLOCKS, len(times))
            return list(np.array_split(times.argsort(kind="stable"), block_count))
    return []


def _draw_resample(
    frame: pd.DataFrame, results: Results, blocks: list[Any], rng: np.random.Generator
) -> pd.DataFrame:
    """Return a bootstrap sample of the `blocks` of `frame`, or of its rows if there are none.

    A random effect would fit the common error of a row and its duplicate, so with random effects
    each drawn block or row is included only once. Otherwise frequency weights of single rows are
    redrawn from the multinomial distribution.
    """
    options = results.options
    has_random_effects = _has_random_effects(results)
    has_frequencies = options.weight_type == "frequency" and options.weights in frame.columns
    if has_frequencies and not blocks and not has_random_effects:
        frequencies = frame[options.weights].fillna(0).to_numpy(float)
        redrawn = rng.multinomial(round(frequencies.sum()), frequencies / frequencies.sum())
        return frame.assign(**{str(options.weights): redrawn})
    count = len(blocks) or len(frame)
    drawn = rng.integers(count, size=count)
    if has_random_effects:
        drawn = np.unique(drawn)
    return frame.take(np.concatenate([blocks[index] for index in drawn]) if blocks else drawn)
