"""Creation of figures, and validation of the axes that a user supplies."""

import math
import threading
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rankgam.errors import InputError
from rankgam.presentation.formatting import format_count

PANEL_SIZE = (4.0, 3.0)  # inches
MAX_PANEL_COLUMNS = 3  # 12 inches, about the width of a screen


class SelfClosingFigure(Figure):
    """A figure that a notebook displays only once.

    A notebook displays a cell's value, and then every open figure. This one closes itself when it
    is displayed as the value.
    """

    def _repr_html_(self) -> None:
        from matplotlib import pyplot

        pyplot.close(self)


def create_detached_figure(size: tuple[float, float]) -> Figure:
    """Return a figure of `size` inches that is not registered with pyplot.

    Any thread may create one, and no global reference keeps it alive.
    """
    return Figure(figsize=size, layout="constrained")


def to_axes_list(axes: Any) -> list[Axes]:
    """Flatten the user's `axes`, which is one Axes or a nested list or array of them."""
    flattened: list[Axes] = np.asarray(axes, dtype=object).ravel().tolist()
    if not flattened or not all(isinstance(item, Axes) for item in flattened):
        raise InputError("axes must be a matplotlib Axes, or a list or array of them.")
    return flattened


def get_or_create_axes(
    axes: Any, panel_count: int, panel_size: tuple[float, float] = PANEL_SIZE
) -> list[Axes]:
    """Return the first `panel_count` of `axes`, or a new grid of `panel_size` inches if None."""
    if axes is not None:
        panels = to_axes_list(axes)
        if len(panels) < panel_count:
            raise InputError(
                f"This plot has {format_count(panel_count, 'panel')}, and axes holds "
                f"{len(panels)}. Give one for each panel."
            )
        return panels[:panel_count]
    row_count = math.ceil(panel_count / MAX_PANEL_COLUMNS)
    column_count = math.ceil(panel_count / row_count)
    figure = _create_figure((column_count * panel_size[0], row_count * panel_size[1]))
    return [figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)]


def get_root_figure(axes: Axes) -> Figure:
    """Return the top-level figure of `axes`, even if they are in a subfigure."""
    return axes.figure.figure


def _create_figure(size: tuple[float, float]) -> Figure:
    """Return a pyplot figure, or a detached one off the main thread, where pyplot is unsafe."""
    if threading.current_thread() is not threading.main_thread():
        return create_detached_figure(size)
    from matplotlib import pyplot

    return pyplot.figure(figsize=size, layout="constrained", FigureClass=SelfClosingFigure)
