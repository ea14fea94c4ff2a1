"""The plot of the selection path: each term's effect size at each step."""

import numpy as np
from matplotlib.axes import Axes

from rankgam.prediction.fitted import FittedModel
from rankgam.presentation.drawing import style
from rankgam.presentation.formatting import format_name, format_number

PATH_FIGURE_SIZE = (7.0, 4.0)  # inches
MAX_LABELLED_PATHS = 10  # the length of matplotlib's colour cycle; the other paths are grey
MAX_PATH_TICKS = 7  # more labels would overlap


def draw_path(axes: Axes, model: FittedModel, names: list[str] | None) -> None:
    """Draw the paths of the covariates in `names`, or of all, with filled markers if nonlinear."""
    path = model.path()
    if names is not None:
        path = path[path["covariate"].isin(names)]
    if path.empty:
        style.draw_message(axes, "No term entered along the path.")
        return
    steps = path.drop_duplicates("step")
    if has_lambdas := steps["lambda1"].notna().all():
        # Each lambda1 is shown with the lambda2 that minimises the criterion.
        steps = steps.sort_values(["lambda1", "criterion"], ascending=[False, True])
        steps = steps.drop_duplicates("lambda1")
    sizes, term_labels = (
        path.pivot(index="step", columns="covariate", values=field).loc[steps["step"]]
        for field in ("effect_size", "label")
    )
    ranked_names = sizes.mean().sort_values(ascending=False).index
    x = np.arange(len(steps))
    axes.plot(x, sizes[ranked_names[MAX_LABELLED_PATHS:]], color=style.GUIDE_COLOUR, linewidth=0.8)
    handles = []
    legend_labels = []
    for index, name in enumerate(ranked_names[:MAX_LABELLED_PATHS]):
        colour = f"C{index}"
        handles += axes.plot(x, sizes[name], "o-", color=colour, markersize=4, mfc="white")
        legend_labels.append(format_name(name, style.TICK_LABEL_WIDTH))
        is_nonlinear = np.asarray(term_labels[name] == "nonlinear")
        axes.plot(x[is_nonlinear], sizes[name][is_nonlinear], "o", color=colour, markersize=4)
    if model.results.options.method == "scad":
        best_step = int(steps["criterion"].argmin())
        handles.append(
            axes.axvline(best_step, color=style.TEXT_COLOUR, linewidth=0.8, linestyle=":")
        )
        legend_labels.append("best criterion")
    style.draw_legend(axes, handles, legend_labels)
    ticks = style.choose_tick_indices(len(steps), MAX_PATH_TICKS)
    tick_values = steps["lambda1" if has_lambdas else "step"].to_numpy()[ticks]
    axes.set_xticks(ticks, [format_number(x, 2) if has_lambdas else str(x) for x in tick_values])
    style.set_number_ticks(axes.yaxis)
    x_label = f"{'first lambda' if has_lambdas else 'step'} (filled dots: nonlinear)"
    style.style_axes(axes, x_label, "size of effect", "Selection path")
