"""Compiled loops over rows, which use the power basis P of `design.py` without forming it.

In each term a row lies in one knot interval, or has one level. The kernels use these arguments:

- `positions[term_id, row]` and `max_extrapolation[term_id]` are the fields of a `Chunk`.
- `layout[j]` describes the j-th main effect of a design: its term id, its number of intervals, its
  order (4 for a cubic spline, 1 for a factor), and its first column in P.
- `starts` holds each row's interval times the order, which is the index of its constant coefficient
  within the term, and `offsets` holds its offset in that interval.

Indices are unsigned so that Numba omits its check for negative ones.
"""

import numpy as np

from rankgam.arrays import Bools, Floats, Ints
from rankgam.compiled import add_four, kernel, kernel_helper

# The number of rows that are processed together, so that they stay in the L1 cache.
TILE_ROWS = 1024
# Consecutive rows add to separate accumulators, so that no addition waits for the previous one.
ACCUMULATOR_LANES = 4
# Unlike literals, these keep an index unsigned when they are added to it.
ONE, TWO, THREE = (np.uint64(k) for k in range(1, 4))


@kernel_helper
def split_position(
    position: float, interval_count: int, max_extrapolation: float
) -> tuple[float, float]:
    """Return the interval of the clipped `position`, and its offset in that interval.

    The conditional expressions let a loop over this function vectorise.
    """
    low, high = 1.0 - max_extrapolation, interval_count - 1.0 + max_extrapolation
    clipped = low if position < low else position
    clipped = high if clipped > high else clipped
    interval = np.floor(clipped)
    interval = 0.0 if interval < 0 else interval
    interval = interval_count - 1.0 if interval > interval_count - 1.0 else interval
    return interval, clipped - interval


@kernel_helper
def split_positions(
    positions: Floats, term_layout: Ints, max_extrapolation: float, starts: Ints, offsets: Floats
) -> None:
    """Set `starts` and `offsets` from one term's `positions` and its row of the layout."""
    interval_count, order = term_layout[1], np.int32(term_layout[2])
    for i in range(len(positions)):
        interval, offsets[i] = split_position(positions[i], interval_count, max_extrapolation)
        starts[i] = np.int32(interval) * order


@kernel
def split_all_positions(
    positions: Floats, max_extrapolation: Floats, layout: Ints, starts: Ints, offsets: Floats
) -> None:
    """Set `starts[j, row]` and `offsets[j, row]` for every term j of `layout`."""
    for j in range(len(layout)):
        term_id = layout[j, 0]
        split_positions(
            positions[term_id], layout[j], max_extrapolation[term_id], starts[j], offsets[j]
        )


@kernel
def add_values(
    positions: Floats,
    max_extrapolation: Floats,
    layout: Ints,
    polynomials: Floats,
    starts: Ints,
    offsets: Floats,
    out: Floats,
) -> None:
    """Add `P polynomials` to `out`. `starts` and `offsets` are buffers of length `TILE_ROWS`."""
    for first_row in range(0, len(out), TILE_ROWS):
        tile = out[first_row : first_row + TILE_ROWS]
        for j in range(len(layout)):
            tile_positions = positions[layout[j, 0], first_row : first_row + TILE_ROWS]
            c = polynomials[layout[j, 3] :]
            if layout[j, 2] == 1:
                for i in range(len(tile)):
                    tile[i] += c[np.uint64(tile_positions[i])]
                continue
            limit = max_extrapolation[layout[j, 0]]
            split_positions(tile_positions, layout[j], limit, starts, offsets)
            for i in range(len(tile)):
                k, t = np.uint64(starts[i]), offsets[i]
                tile[i] += c[k] + t * (c[k + ONE] + t * (c[k + TWO] + t * c[k + THREE]))


@kernel_helper
def add_powers(out: Floats, k: np.uint64, weight: float, t: float) -> None:
    """Add `weight * (1, t, t^2, t^3)` to `out[k : k + 4]`."""
    square = t * t
    add_four(out, k, weight, (1.0, t, square, square * t))


@kernel
def add_moments(
    positions: Floats,
    max_extrapolation: Floats,
    layout: Ints,
    values: Floats,
    starts: Ints,
    offsets: Floats,
    out: Floats,
) -> None:
    """Add `P' values` to `out`, and the sum of `values` to its last entry.

    `out` consists of `ACCUMULATOR_LANES` equal parts, which the caller must add up. `starts` and
    `offsets` are buffers of length `TILE_ROWS`.
    """
    stride = np.uint64(len(out) // ACCUMULATOR_LANES)
    for first_row in range(0, len(values), TILE_ROWS):
        tile = values[first_row : first_row + TILE_ROWS]
        total = 0.0
        for i in range(len(tile)):
            total += tile[i]
        out[-1] += total
        for j in range(len(layout)):
            tile_positions = positions[layout[j, 0], first_row : first_row + TILE_ROWS]
            moments = out[layout[j, 3] :]
            if layout[j, 2] == 1:
                for i in range(len(tile)):
                    k = np.uint64(tile_positions[i]) + np.uint64(i % ACCUMULATOR_LANES) * stride
                    moments[k] += tile[i]
                continue
            limit = max_extrapolation[layout[j, 0]]
            split_positions(tile_positions, layout[j], limit, starts, offsets)
            for i in range(len(tile)):
                k = np.uint64(starts[i]) + np.uint64(i % ACCUMULATOR_LANES) * stride
                add_powers(moments, k, tile[i], offsets[i])


@kernel
def raise_leverages(
    positions: Floats,
    max_extrapolation: float,
    polynomials: Floats,
    is_sparse: Bools,
    weights: Floats,
    out: Floats,
    weight_sums: Floats,
) -> None:
    """Raise `out` to each row's leverage in one term, and add `weights` to `weight_sums[interval]`.

    `polynomials[interval]` is the leverage as a polynomial in the offset. It is evaluated only in
    the intervals marked by `is_sparse`, since elsewhere it cannot exceed `out`.
    """
    for i in range(len(positions)):
        interval = np.uint64(min(max(int(positions[i]), 0), len(weight_sums) - 1))
        weight_sums[interval] += weights[i]
        if is_sparse[interval]:
            t = split_position(positions[i], len(weight_sums), max_extrapolation)[1]
            leverage = 0.0
            for power in range(polynomials.shape[1] - 1, -1, -1):
                leverage = leverage * t + polynomials[interval, power]
            out[i] = max(out[i], leverage)


@kernel
def add_products(
    starts: Ints,
    offsets: Floats,
    layout: Ints,
    left_term: int,
    first_right_term: int,
    stop_term: int,
    weights: Floats,
    out: Floats,
) -> None:
    """Add a block of `P' diag(weights) P` to `out`.

    Its rows are those of `left_term`, and its columns those of the terms from
    `first_right_term` up to `stop_term`. All are indices into `layout`.
    """
    flat, stride = out.reshape(-1), np.uint64(out.shape[1])
    left, s = starts[left_term], offsets[left_term]
    for j in range(first_right_term, stop_term):
        right, t = starts[j], offsets[j]
        column = np.uint64(layout[j, 3] - layout[first_right_term, 3])
        if layout[j, 2] == 1:
            for i in range(len(weights)):
                k, weight = column + left[i] * stride + right[i], weights[i]
                for _ in range(layout[left_term, 2]):
                    flat[k] += weight
                    k, weight = k + stride, weight * s[i]
        elif layout[left_term, 2] == 1:
            for i in range(len(weights)):
                add_powers(flat, column + left[i] * stride + right[i], weights[i], t[i])
        else:
            for i in range(len(weights)):
                k, weight = column + left[i] * stride + right[i], weights[i]
                left_offset, right_offset = s[i], t[i]
                for _ in range(4):
                    add_powers(flat, k, weight, right_offset)
                    k, weight = k + stride, weight * left_offset


@kernel
def add_interaction_values(
    starts: Ints, offsets: Floats, layout: Ints, left: int, right: int, table: Floats, out: Floats
) -> None:
    """Add a piecewise polynomial in the offsets of the terms `left` and `right` to `out`.

    Both are indices into `layout`. `table` holds the coefficients, with rows for the left term's
    columns of P and columns for the right term's.
    """
    flat, stride = table.reshape(-1), np.uint64(table.shape[1])
    left_order, right_order = layout[left, 2], layout[right, 2]
    for i in range(len(out)):
        k, t = starts[left, i] * stride + starts[right, i], offsets[right, i]
        power, total = 1.0, 0.0
        for _ in range(left_order):
            value = flat[k]
            if right_order > 1:
                value += t * (flat[k + ONE] + t * (flat[k + TWO] + t * flat[k + THREE]))
            k, power, total = k + stride, power * offsets[left, i], total + power * value
        out[i] += total


@kernel
def fill_columns(starts: Ints, offsets: Floats, order: int, pieces: Floats, out: Floats) -> None:
    """Set `out[j, row]` to one term's j-th basis function, whose coefficients are `pieces[j]`."""
    for j in range(len(pieces)):
        c, column = pieces[j], out[j]
        if order == 1:
            for i in range(len(starts)):
                column[i] = c[starts[i]]
            continue
        for i in range(len(starts)):
            k, t = np.uint64(starts[i]), offsets[i]
            column[i] = c[k] + t * (c[k + ONE] + t * (c[k + TWO] + t * c[k + THREE]))


@kernel
def fill_products(margins: Floats, factors: Ints, out: Floats) -> None:
    """Set `out[j]` to the product of the rows `factors[0, j]` and `factors[1, j]` of `margins`."""
    for j in range(len(out)):
        first, second, product = margins[factors[0, j]], margins[factors[1, j]], out[j]
        for i in range(len(product)):
            product[i] = first[i] * second[i]


@kernel
def add_rows(groups: Ints, weights: Floats, matrix: Floats, out: Floats) -> None:
    """Add `weights[i, k] * matrix[i]` to `out[groups[i, k]]`, for every i and k."""
    for i in range(len(matrix)):
        for k in range(groups.shape[1]):
            row, sums, weight = matrix[i], out[groups[i, k]], weights[i, k]
            for j in range(len(row)):
                sums[j] += weight * row[j]


@kernel_helper
def compute_grid_position(residual: float, scale: float, bin_count: int) -> float:
    """Return the fractional bin index of `residual`, in `[0, bin_count)`.

    The grid is uniform in `residual / (|residual| + scale)`, so it is finest near zero and covers
    the whole real line.
    """
    return min(
        0.5 * bin_count * (1.0 + residual / (abs(residual) + scale)), bin_count * (1.0 - 1e-12)
    )


@kernel
def interpolate_scores(
    residuals: Floats, scale: float, table: Floats, slope: float, out: Floats
) -> None:
    """Set `out` to `table`, interpolated on the grid at `residuals`, plus `slope * residuals`."""
    for i in range(len(residuals)):
        position = compute_grid_position(residuals[i], scale, len(table) - 1)
        k = np.uint64(position)
        out[i] = table[k] + (position - k) * (table[k + ONE] - table[k]) + slope * residuals[i]


@kernel
def interpolate_scores_after_step(
    residuals: Floats,
    steps: Floats,
    weights: Floats,
    scale: float,
    table: Floats,
    nodes: Floats,
    integrals: Floats,
    slope: float,
    out: Floats,
) -> float:
    """Set `out` to the scores at `residuals - steps`, and return the change in the loss.

    That change is the weighted sum of the integrals of the score function from each old residual to
    the new one. `integrals` holds the antiderivative of `table` at the grid's `nodes`. For a
    residual that stays in its bin, the trapezoidal rule is applied directly, so that an outlier
    causes no cancellation.
    """
    total = 0.0
    for i in range(len(residuals)):
        old, new = residuals[i], residuals[i] - steps[i]
        old_position = compute_grid_position(old, scale, len(table) - 1)
        new_position = compute_grid_position(new, scale, len(table) - 1)
        j, k = np.uint64(old_position), np.uint64(new_position)
        old_score = table[j] + (old_position - j) * (table[j + ONE] - table[j])
        new_score = table[k] + (new_position - k) * (table[k + ONE] - table[k])
        within = -steps[i] * (old_score + new_score)
        # Integrate from each bin's node that is nearer to zero, since the outermost nodes are huge.
        a, b = j + np.uint64(old < 0), k + np.uint64(new < 0)
        a, b = min(a, np.uint64(len(table) - 1)), min(b, np.uint64(len(table) - 1))
        new_remainder = (new - nodes[b]) * (table[b] + new_score)
        across = new_remainder - (old - nodes[a]) * (table[a] + old_score)
        across += 2 * (integrals[b] - integrals[a])
        total += weights[i] * ((within if j == k else across) - slope * steps[i] * (old + new))
        out[i] = new_score + slope * new
    return total / 2


@kernel
def interpolate_slopes(
    residuals: Floats, scale: float, table: Floats, slope: float, out: Floats
) -> None:
    """Set `out` to the derivative of `interpolate_scores`, averaged over a bin to be continuous."""
    bin_count = len(table) - 1
    for i in range(len(residuals)):
        position = compute_grid_position(residuals[i], scale, bin_count)
        k = max(min(int(position + 0.5), bin_count - 1), 1)
        left, right = table[k] - table[k - 1], table[min(k + 1, bin_count)] - table[k]
        increment = left + (right - left) * min(max(position + 0.5 - k, 0.0), 1.0)
        out[i] = slope + increment * 0.5 * bin_count * scale / (abs(residuals[i]) + scale) ** 2


@kernel
def add_histogram(residuals: Floats, weights: Floats, scale: float, out: Floats) -> None:
    """Add each residual's weight to `out[bin, 0]`, and its weighted value to `out[bin, 1]`."""
    for i in range(len(residuals)):
        k = np.uint64(compute_grid_position(residuals[i], scale, len(out)))
        out[k, 0] += weights[i]
        out[k, 1] += weights[i] * residuals[i]


@kernel
def fill_positions(values: Floats, edges: Floats, max_offset: float, out: Floats) -> float:
    """Set `out` to the positions of `values`, and return their largest distance beyond `edges`.

    That distance and `max_offset`, at which positions are clipped, are in multiples of the range of
    `edges`. This is a faster `basis.compute_positions`: it counts the edges below each value,
    which vectorises, whereas a binary search does not.
    """
    last, span = len(edges) - 1, edges[-1] - edges[0]
    max_distance = 0.0
    for first_row in range(0, len(values), TILE_ROWS):
        x = values[first_row : first_row + TILE_ROWS]
        tile = out[first_row : first_row + TILE_ROWS]
        for i in range(len(x)):
            tile[i] = 0
        for k in range(1, last):
            edge = edges[k]
            for i in range(len(x)):
                tile[i] += np.float32(x[i] >= edge)
        for i in range(len(x)):
            if x[i] < edges[0]:
                tile[i] = 1 + max((x[i] - edges[0]) / span, -max_offset)
                max_distance = max(max_distance, edges[0] - x[i])
            elif x[i] > edges[last]:
                tile[i] = last + 1 + min((x[i] - edges[last]) / span, max_offset)
                max_distance = max(max_distance, x[i] - edges[last])
            else:
                low = np.uint64(tile[i])
                tile[i] = low + ONE + (x[i] - edges[low]) / (edges[low + ONE] - edges[low])
    return float(max_distance / span)
