"""The joint effect of an interaction's two columns on a grid, and its one-line description."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from rankgam.arrays import Floats, Ints
from rankgam.data.schema import Column
from rankgam.prediction.fitted import FittedModel
from rankgam.presentation.descriptions import LEVEL_NAME_WIDTH
from rankgam.presentation.formatting import (
    format_axis_value,
    format_name,
    format_number,
    format_phase,
)
from rankgam.presentation.response import format_link_scale
from rankgam.results import InteractionEffect

MAX_UNROUNDED_GRID_SIZE = 40  # a longer grid is evenly spaced, so its values were not observed
# If more of the centre of a surface's grid has no rows nearby, it is described by its extremes.
MAX_UNSUPPORTED_FRACTION = 0.2
CONTRAST_ENDPOINT_COUNT = 5  # candidate endpoints of a contrast along a nonlinear column


@dataclass(frozen=True, eq=False)
class InteractionAxis:
    """One column of an interaction, with its `values` on the grid.

    `representative_indices` are the sorted indices in `values` of a few values that are typical of
    the rows. `is_discrete` holds for a factor or a column with two values, and `is_linear` if the
    interaction is linear in this column.
    """

    name: str
    values: pd.Series
    representative_indices: Ints
    is_discrete: bool
    is_linear: bool
    column: Column

    @property
    def central_indices(self) -> Ints:
        """The indices in `values` from the first representative value to the last."""
        return np.arange(self.representative_indices[0], self.representative_indices[-1] + 1)

    def format_value(self, index: Any) -> str:
        """Return the grid value at `index` for display."""
        value = self.values.iloc[index]
        if isinstance(value, str):
            return format_name(value, LEVEL_NAME_WIDTH)
        if self.column.period:
            return format_phase(self.column, value)
        span = self.values.iloc[-1] - self.values.iloc[0]
        if isinstance(value, float) and len(self.values) > MAX_UNROUNDED_GRID_SIZE:
            value = round(value, 2 - math.ceil(math.log10(span / 2)))
        return format_axis_value(value, span)

    def format_name_and_value(self, index: Any) -> str:
        """Return the column's name followed by the grid value at `index`."""
        return f"{format_name(self.name, LEVEL_NAME_WIDTH)} {self.format_value(index)}"


@dataclass(frozen=True, eq=False)
class InteractionGrid:
    """The joint effect of an interaction's columns, with its pointwise confidence limits.

    `effect`, `lower` and `upper` have shape (len(x_axis.values), len(by_axis.values)), and are NaN
    where no rows lie nearby. `response` is the response's name on the link scale.
    """

    response: str
    name: str
    interaction: InteractionEffect
    x_axis: InteractionAxis
    by_axis: InteractionAxis
    effect: Floats
    lower: Floats
    upper: Floats

    @property
    def has_sparse_support(self) -> bool:
        """Whether this is a surface in columns so dependent that neither can be varied alone."""
        centre = self.effect[np.ix_(self.x_axis.central_indices, self.by_axis.central_indices)]
        nan_fraction = float(np.isnan(centre).mean())
        return self.interaction.form == "surface" and nan_fraction > MAX_UNSUPPORTED_FRACTION

    @staticmethod
    def from_model(model: FittedModel, name: str) -> InteractionGrid:
        """Evaluate the interaction `name` of `model` on its stored grid."""
        results = model.results
        interaction = results.get_interactions_by_name()[name]
        basis = interaction.term
        table = model.effect(name)
        shape = interaction.support.shape
        grid_values = table["first"].iloc[:: shape[1]], table["second"].iloc[: shape[1]]
        axes = []
        for k, column_name in enumerate(results.get_parent_names(interaction)):
            grid = interaction.grids[k]
            nearest_indices = np.abs(grid[:, None] - interaction.usual[k]).argmin(axis=0)
            axes.append(
                InteractionAxis(
                    name=column_name,
                    values=grid_values[k],
                    representative_indices=np.unique(nearest_indices),
                    is_discrete=len(grid) == 2 or basis.margins[k].order == 1,
                    is_linear=not basis.directions[k].any(),
                    column=results.effects[basis.parents[k]].column,
                )
            )
        matrices = [
            table[statistic].where(table["supported"]).to_numpy().reshape(shape)
            for statistic in ("effect", "lower", "upper")
        ]
        x_axis, by_axis = sorted(axes, key=_get_axis_sort_key)
        if x_axis is not axes[0]:
            matrices = [matrix.T for matrix in matrices]
        response = format_link_scale(results)
        return InteractionGrid(response, name, interaction, x_axis, by_axis, *matrices)


def _get_axis_sort_key(axis: InteractionAxis) -> tuple[int, int]:
    """Return the priority of `axis` as the x axis: linear, nonlinear, then discrete by size."""
    if axis.is_discrete:
        return 2, -len(axis.values)
    return (0 if axis.is_linear else 1), 0


def find_inseparable_columns(model: FittedModel) -> dict[str, str]:
    """Map each column of an interaction with sparse support to that interaction's name.

    The main effect of such a column is an average over regions that contain no rows.
    """
    interaction_names = {}
    for name, interaction in model.results.get_interactions_by_name().items():
        if interaction.form == "surface" and not interaction.support.all():
            grid = InteractionGrid.from_model(model, name)
            if grid.has_sparse_support:
                interaction_names[grid.x_axis.name] = name
                interaction_names[grid.by_axis.name] = name
    return interaction_names


def describe_interaction(grid: InteractionGrid) -> str:
    """Describe the contrast in one column of `grid` that varies most with the other, the moderator.

    The contrast is quoted at the two values of the moderator where it is smallest and largest. If
    too few contrasts have rows at both endpoints, the extremes of the effect are described instead.
    """
    if grid.has_sparse_support:
        return _describe_extremes(grid)
    moderator_indices: Ints
    if grid.by_axis.is_discrete and (grid.x_axis.is_discrete or not grid.x_axis.is_linear):
        focal, moderator = grid.by_axis, grid.x_axis
        effect = grid.effect.T
        endpoints = np.arange(len(effect))
        moderator_indices = np.arange(len(moderator.values))
    else:
        focal, moderator = grid.x_axis, grid.by_axis
        effect = grid.effect
        first, last = focal.representative_indices[[0, -1]]
        endpoint_count = 2 if focal.is_linear else CONTRAST_ENDPOINT_COUNT
        endpoints = np.unique(np.linspace(first, last, endpoint_count).round().astype(int))
        moderator_indices = moderator.central_indices
    if len(endpoints) < 2:
        return _describe_extremes(grid)
    starts, ends = (endpoints[indices] for indices in np.triu_indices(len(endpoints), 1))
    effect = effect[:, moderator_indices]
    contrasts = np.ma.masked_invalid(effect[ends] - effect[starts])
    ranges = (contrasts.max(axis=1) - contrasts.min(axis=1)).filled(0)
    if not ranges.any():
        return _describe_extremes(grid)
    widest = ranges.argmax()
    contrast = contrasts[widest]
    estimates = ", but ".join(
        f"{format_number(contrast[k], sign='+')} at "
        f"{moderator.format_name_and_value(moderator_indices[k])}"
        for k in sorted([contrast.argmin(), contrast.argmax()])
    )
    start = focal.format_name_and_value(starts[widest])
    return f"{start} to {focal.format_value(ends[widest])}: {estimates}"


def _describe_extremes(grid: InteractionGrid) -> str:
    """Describe where `grid` has its highest lower confidence limit, and its lowest upper one."""
    extremes = {"highest": np.nanargmax(grid.lower), "lowest": np.nanargmin(grid.upper)}
    phrases = []
    for extreme, flat_index in extremes.items():
        i, j = np.unravel_index(flat_index, grid.effect.shape)
        x_text = grid.x_axis.format_name_and_value(i)
        by_text = grid.by_axis.format_name_and_value(j)
        phrases.append(f"{extreme} near {x_text}, {by_text}")
    return "; ".join(phrases)
