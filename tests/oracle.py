"""Plain loops over the definitions, in float64 or int64. Nothing here comes from jconv.

Arrays are channels first, weights are in PyTorch's layouts, and options have one entry per axis.
"""

import itertools

import numpy as np


def wide(array):
    array = np.asarray(array)
    return array.astype(
        {"c": np.complex128, "i": np.int64, "u": np.int64}.get(array.dtype.kind, float)
    )


def source(position, size, before, after, mode):
    """The cell that a position of the padded axis shows, or None for a zero."""
    first, end = max(-before, 0), size - max(-after, 0)
    cell = position - before
    if first <= cell < end:
        return cell
    if mode == "zeros":
        return None
    if mode == "replicate" or end - first == 1:
        return min(max(cell, first), end - 1)
    if mode == "circular":
        return first + (cell - first) % (end - first)
    while not first <= cell < end:
        repeats = mode == "symmetric"  # The edge cell.
        cell = 2 * first - cell - repeats if cell < first else 2 * (end - 1) - cell + repeats
    return cell


def links(size, grid, kernel, stride, padding, dilation, mode):
    """Every (window, tap, cell) in which the tap of the window reads the cell."""
    modes = [mode] * len(size) if isinstance(mode, str) else mode
    for window in np.ndindex(*grid):
        for tap in np.ndindex(*kernel):
            cell = tuple(
                source(window[a] * stride[a] + tap[a] * dilation[a], size[a], *padding[a], modes[a])
                for a in range(len(size))
            )
            if None not in cell:
                yield window, tap, cell


def grid_of(size, kernel, stride, padding, dilation):
    return tuple(
        (size[a] + sum(padding[a]) - dilation[a] * (kernel[a] - 1) - 1) // stride[a] + 1
        for a in range(len(size))
    )


def _blocks(w, groups):
    outputs, inputs = w.shape[0] // groups, w.shape[1]
    return [
        (slice(g * outputs, (g + 1) * outputs), slice(g * inputs, (g + 1) * inputs))
        for g in range(groups)
    ]


def conv(x, w, stride, padding, dilation, groups=1, padding_mode="zeros"):
    x, w = wide(x), wide(w)
    grid = grid_of(x.shape[2:], w.shape[2:], stride, padding, dilation)
    y = np.zeros((len(x), len(w), *grid), np.result_type(x, w))
    for at, tap, cell in links(
        x.shape[2:], grid, w.shape[2:], stride, padding, dilation, padding_mode
    ):
        for o, i in _blocks(w, groups):
            y[:, o, *at] += x[:, i, *cell] @ w[o, :, *tap].T
    return y


def data_grad(y, w, size, stride, padding, dilation, groups=1, padding_mode="zeros"):
    y, w = wide(y), wide(w)
    x = np.zeros((len(y), w.shape[1] * groups, *size), np.result_type(y, w))
    for at, tap, cell in links(
        size, y.shape[2:], w.shape[2:], stride, padding, dilation, padding_mode
    ):
        for o, i in _blocks(w, groups):
            x[:, i, *cell] += y[:, o, *at] @ w[o, :, *tap]
    return x


def weight_grad(x, y, kernel, stride, padding, dilation, groups=1, padding_mode="zeros"):
    x, y = wide(x), wide(y)
    w = np.zeros((y.shape[1], x.shape[1] // groups, *kernel), np.result_type(x, y))
    for at, tap, cell in links(
        x.shape[2:], y.shape[2:], kernel, stride, padding, dilation, padding_mode
    ):
        for o, i in _blocks(w, groups):
            w[o, :, *tap] += y[:, o, *at].T @ x[:, i, *cell]
    return w


def conv_transpose(
    x, w, stride, padding, dilation, groups=1, padding_mode="zeros", output_padding=None
):
    extra = output_padding or [0] * len(stride)
    size = tuple(
        (n - 1) * stride[a] + dilation[a] * (w.shape[2 + a] - 1) + 1 - sum(padding[a]) + extra[a]
        for a, n in enumerate(x.shape[2:])
    )
    return data_grad(x, w, size, stride, padding, dilation, groups, padding_mode)


def unfold(x, kernel, stride, padding, dilation, padding_mode="zeros"):
    """In the grid form, and in x's own dtype."""
    grid = grid_of(x.shape[2:], kernel, stride, padding, dilation)
    columns = np.zeros((*x.shape[:2], *kernel, *grid), x.dtype)
    for at, tap, cell in links(x.shape[2:], grid, kernel, stride, padding, dilation, padding_mode):
        columns[:, :, *tap, *at] = x[:, :, *cell]
    return columns.reshape(len(x), x.shape[1] * np.prod(kernel), *grid)


def fold(columns, size, kernel, stride, padding, dilation, padding_mode="zeros"):
    grid = columns.shape[2:]
    columns = wide(columns).reshape(len(columns), -1, *kernel, *grid)
    x = np.zeros((*columns.shape[:2], *size), columns.dtype)
    for at, tap, cell in links(size, grid, kernel, stride, padding, dilation, padding_mode):
        x[:, :, *cell] += columns[:, :, *tap, *at]
    return x


def segmented_step(x, state, w, dilation, groups, ids, state_ids, lengths):
    """One chunk of a causal convolution, a sample at a time: the output and the new state."""
    x, y, kept = wide(x), np.zeros((len(x), len(w), x.shape[2])), wide(state).copy()
    for row in range(len(x)):
        past, current = wide(state[row]), state_ids[row]
        for t in range(x.shape[2]):
            if ids[row, t] != current:
                past, current = np.zeros_like(past), ids[row, t]
            window = np.concatenate([past, x[row, :, t : t + 1]], axis=1)
            past = window[:, 1:]
            if current >= 0:
                y[row, :, t] = conv(window[None], w, [1], [(0, 0)], [dilation], groups)[0, :, 0]
                if t < lengths[row]:
                    kept[row] = past
    return y, kept


def sliding_cells(size, kernel, stride, padding, dilation=1, ceil_mode=False):
    """For one axis of a pooling: each window's cells, and its length with the padding."""
    (before, after), span, windows = padding, dilation * (kernel - 1) + 1, []
    for start in range(-before, size, stride):
        overhang = start + span - size - after
        if overhang <= 0 or (ceil_mode and overhang < stride):
            cells = [cell for cell in range(start, start + span, dilation) if 0 <= cell < size]
            windows.append((cells, span - max(overhang, 0)))
    return windows


def adaptive_cells(size, count):
    bounds = [(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]
    return [(list(range(start, stop)), stop - start) for start, stop in bounds]


def pool(x, dy, axes, kind):
    """The result and its gradient. `kind` is "max", "mean" or "mean with padding"."""
    x = wide(x)
    y, dx = np.zeros(dy.shape), np.zeros(x.shape)
    for at in np.ndindex(dy.shape[2:]):
        lines, lengths = zip(*(axis[i] for axis, i in zip(axes, at, strict=True)), strict=True)
        cells = list(itertools.product(*lines))
        if kind != "max":
            count = len(cells) if kind == "mean" else np.prod(lengths)
            for cell in cells:
                y[:, :, *at] += x[:, :, *cell] / count
                dx[:, :, *cell] += dy[:, :, *at] / count
            continue
        best, winner = np.full(x.shape[:2], -np.inf), np.zeros(x.shape[:2])
        for number, cell in enumerate(cells):
            wins = (x[:, :, *cell] > best) | np.isnan(x[:, :, *cell])
            best[wins], winner[wins] = x[:, :, *cell][wins], number
        y[:, :, *at] = best
        for number, cell in enumerate(cells):
            dx[:, :, *cell] += dy[:, :, *at] * (winner == number)
    return y, dx
