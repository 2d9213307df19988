"""The causal ops: any chunking gives the offline result, and that is the oracle's."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import assert_close, normal, reorder_weight, signal, to_layout
from jax import lax

import jconv

W = np.float32([[1, 10, 100]])


def random_layer(rng):
    groups, inputs, outputs = rng.choice([1, 2, 3], 3).tolist()
    kernel, stride, dilation = (int(rng.integers(1, top)) for top in (6, 4, 3))
    options = {"stride": stride, "dilation": dilation, "groups": groups}
    return normal(rng, groups * outputs, inputs, kernel), options, bool(rng.integers(2))


def in_chunks(update, cuts, last, x, *parameters, **options):
    state, outputs, axis = None, [], 1 if last else 2
    for chunk in jnp.split(x, cuts, axis):
        y, state = update(chunk, state, *parameters, channels_last=last, **options)
        outputs.append(y)
    return jnp.concatenate(outputs, axis)


def check_offline_and_chunked(offline, update, cuts, last, operands, expected, **options):
    def with_gradients(f):
        y, pullback = jax.vjp(f, *operands)
        return y, *pullback(jnp.cos(y))

    whole, chunked = jax.jit(
        lambda: (
            with_gradients(lambda *a: offline(*a, channels_last=last, **options)),
            with_gradients(lambda *a: in_chunks(update, cuts, last, *a, **options)),
        )
    )()
    assert_close(whole[0], to_layout(expected, last))
    assert_close(chunked, whole, 3e-5)


@pytest.mark.parametrize("seed", range(14))
def test_any_chunking_of_a_convolution(seed):
    rng = np.random.default_rng(seed)
    w, options, last = random_layer(rng)
    stride, dilation, groups = options.values()
    span = dilation * (w.shape[2] - 1) + 1
    align = "end" if seed % 2 and span >= stride else "start"
    mode = "replicate" if seed % 3 == 0 else "zeros"
    x, bias = normal(rng, 2, groups * w.shape[1], 6 * stride), normal(rng, len(w))
    padding = [(span - (stride if align == "end" else 1), 0)]
    expected = np.tanh(
        oracle.conv(x, w, [stride], padding, [dilation], groups, mode) + bias[:, None]
    )
    cuts = stride * np.sort(rng.integers(mode == "replicate", 7, 3))
    options |= {"align": align, "padding_mode": mode, "activation": "tanh", "weight_layout": "KIO"}
    operands = (to_layout(x, last), reorder_weight(w, "OIK", "KIO"), bias)
    ops = (jconv.causal_conv1d, jconv.causal_conv1d_update)
    check_offline_and_chunked(*ops, cuts, last, operands, expected, **options)


@pytest.mark.parametrize("seed", range(20, 30))
def test_any_chunking_of_a_transposed_convolution(seed):
    rng = np.random.default_rng(seed)
    w, options, last = random_layer(rng)
    stride, dilation, groups = options.values()
    x, bias = normal(rng, 2, len(w), 6), normal(rng, groups * w.shape[1])
    expected = (
        oracle.data_grad(x, w, (6 * stride,), [stride], [(0, 99)], [dilation], groups)
        + bias[:, None]
    )
    ops = (jconv.causal_conv_transpose1d, jconv.causal_conv_transpose1d_update)
    cuts, operands = np.sort(rng.integers(0, 7, 3)), (to_layout(x, last), w, bias)
    check_offline_and_chunked(*ops, cuts, last, operands, expected, **options)


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate"])
@pytest.mark.parametrize(("align", "padding"), [("start", (3, 0)), ("end", (1, 2))])
def test_offline_fills_the_last_block(rng, mode, align, padding):
    x, w = normal(rng, 1, 2, 7), normal(rng, 3, 2, 4)
    y = jconv.causal_conv1d(x, w, stride=3, align=align, padding_mode=mode)
    assert_close(y, oracle.conv(x, w, [3], [padding], [1], 1, mode))
    assert jconv.causal_conv1d(x[..., :0], w, stride=3, align=align, padding_mode=mode).shape == (
        1,
        3,
        0,
    )


@pytest.mark.parametrize("seed", range(40, 52))
def test_segments_state_and_lengths(seed):
    rng = np.random.default_rng(seed)
    w, options, last = random_layer(rng)
    options["stride"], length = 1, (9, 2, 0)[seed % 3]
    channels, history = options["groups"] * w.shape[1], options["dilation"] * (w.shape[2] - 1)
    x, state = normal(rng, 8, channels, length), normal(rng, 8, channels, history)
    ids = rng.integers(-1, 2, (8, 5)).repeat(2, axis=1)[:, :length]
    state_ids, lengths = rng.integers(0, 2, 8), rng.integers(0, length + 1, 8)
    zeros, full = np.zeros_like(ids), np.full(8, length)
    first = ids[:, 0] if length else state_ids
    x_given, state_given = to_layout(x, last), to_layout(state, last)

    def expect(state, *segments):
        results = oracle.segmented_step(
            x, state, w, options["dilation"], options["groups"], *segments
        )
        return tuple(to_layout(array, last) for array in results)

    for given, segments in [
        ({"lengths": lengths}, (zeros, 0 * state_ids, lengths)),
        ({"segment_ids": ids}, (ids, first, full)),
        (
            {"segment_ids": ids, "state_segment_id": state_ids, "lengths": lengths},
            (ids, state_ids, lengths),
        ),
    ]:
        results = jconv.causal_conv1d_update(
            x_given, state_given, w, channels_last=last, **options, **given
        )
        assert_close(results, expect(state, *segments))
    y = jconv.causal_conv1d(x_given, w, segment_ids=ids, channels_last=last, **options)
    assert_close(y, expect(0 * state, ids, first, full)[0])


def test_packed_segments_equal_separate_calls_in_value_and_gradient(rng):
    x, w, bias = normal(rng, 1, 3, 9), normal(rng, 3, 4), normal(rng, 3)
    ids = np.array([[5, 5, 5, 5, 2, 5, 5, 5, 5]])

    def packed(x, w):
        y0, state = jconv.causal_conv1d_update(x[..., :6], None, w, bias, segment_ids=ids[:, :6])
        y1, _ = jconv.causal_conv1d_update(x[..., 6:], state, w, bias, segment_ids=ids[:, 6:])
        return jnp.sin(jnp.concatenate([y0, y1], 2)).sum()

    def separate(x, w):
        return sum(
            jnp.sin(jconv.causal_conv1d(part, w, bias)).sum() for part in jnp.split(x, [4, 5], 2)
        )

    assert_close(*(jax.jit(jax.value_and_grad(f, (0, 1)))(x, w) for f in (packed, separate)))


def test_known_answers():
    x, ids = signal(1, 2, 3, 4, 5), [[0, 0, 0, 1, 1]]
    assert jconv.causal_conv1d(x, W, segment_ids=ids).tolist() == [[[100, 210, 321, 400, 540]]]
    y, state = jconv.causal_conv1d_update(x, signal(7, 8), W, segment_ids=ids)
    assert (y.tolist(), state.tolist()) == ([[[187, 218, 321, 400, 540]]], [[[4, 5]]])
    y = jconv.causal_conv1d(
        signal(np.nan, 9, 1, 2), W, segment_ids=[[-1, -1, 0, 0]], activation=jnp.abs
    )
    assert y.tolist() == [[[0, 0, 100, 210]]]
    for options, expected in [
        ({}, [100, 321]),
        ({"align": "end"}, [210, 432]),
        ({"align": "END", "padding_mode": "replicate"}, [211, 432]),
    ]:
        assert jconv.causal_conv1d(signal(1, 2, 3, 4), W, stride=2, **options).tolist() == [
            [expected]
        ]


def test_scan_from_the_state_of_an_empty_chunk():
    def step(state, x):
        return jconv.causal_conv_transpose1d_update(x, state, signal(1, 10, 100, 1000), [0.5], 2)[
            ::-1
        ]

    first, _ = step(None, signal())
    state, y = lax.scan(step, first, np.float32([1, 2, 3]).reshape(3, 1, 1, 1))
    assert y.reshape(3, 2).tolist() == [[1.5, 10.5], [102.5, 1020.5], [203.5, 2030.5]]
    assert state.tolist() == [[[300, 3000]]]


def test_gradient_through_a_scan(rng):
    x, w = normal(rng, 2, 3, 6), normal(rng, 3, 4)

    def streamed(x, w):
        def step(state, sample):
            return jconv.causal_conv1d_update(sample[..., None], state, w, activation="silu")[::-1]

        _, first = jconv.causal_conv1d_update(x[..., :0], None, w)
        return jnp.sin(lax.scan(step, first, x.transpose(2, 0, 1))[1]).sum()

    def offline(x, w):
        return jnp.sin(jconv.causal_conv1d(x, w, activation="silu")).sum()

    assert_close(jax.grad(streamed, (0, 1))(x, w), jax.grad(offline, (0, 1))(x, w))


@pytest.mark.parametrize(
    ("update", "state_dtype"),
    [
        (jconv.causal_conv1d_update, jnp.bfloat16),
        (jconv.causal_conv_transpose1d_update, jnp.float32),
    ],
)
def test_state_never_changes_the_dtype(update, state_dtype):
    x, w = signal(1, 2, dtype=jnp.bfloat16), W.astype(jnp.bfloat16)
    for given in (None, signal(0, 0)):
        y, state = update(x, given, w)
        assert (y.dtype, state.dtype) == (jnp.bfloat16, state_dtype)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (
            "causal_conv1d_update",
            {"state": signal(1)},
            r"state has shape \(1, 1, 1\).* \(1, 1, 2\)",
        ),
        ("causal_conv_transpose1d_update", {"state": signal(1)}, r"need \(1, 1, 2\)"),
        ("causal_conv1d_update", {"stride": 3}, r"length 4.* multiple of stride=3"),
        ("causal_conv1d_update", {"padding_mode": "reflect"}, r"'zeros' or 'replicate'"),
        ("causal_conv1d_update", {"padding_mode": "edge", "x": signal()}, r"cannot be empty"),
        ("causal_conv1d_update", {"lengths": [5]}, r"lengths=\[5\] must lie from 0 to .* 4"),
        ("causal_conv1d_update", {"lengths": [1], "stride": 2}, r"must be multiples of stride=2"),
        ("causal_conv1d_update", {"state_segment_id": [0]}, r"without segment_ids"),
        ("causal_conv1d", {"padding_mode": "circular"}, r"have not come yet"),
        ("causal_conv1d", {"segment_ids": [0, 0, 0, 0]}, r"shape \(4,\).* needs \(1, 4\)"),
        ("causal_conv1d", {"align": "end", "stride": 4}, r"at least stride=4"),
        ("causal_conv1d", {"x": np.ones((1, 4))}, r"exactly the axes"),
        ("causal_conv1d", {"weight": W.T}, r"depthwise, \(C, K\)"),
        ("causal_conv_transpose1d", {"padding_mode": "reflect"}, r"only 'zeros'"),
    ],
)
def test_errors(function, options, message):
    arguments = {"x": signal(1, 2, 3, 4), "weight": W} | (
        {"state": None} if "update" in function else {}
    )
    with pytest.raises(ValueError, match=f"^jconv.{function}: .*{message}"):
        getattr(jconv, function)(**arguments | options)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    ("taps", "stride", "dilation"), [(4, 2, 1), (7, 3, 1), (3, 2, 3), (2, 4, 1), (3, 1, 2)]
)
@pytest.mark.parametrize(
    "update", [jconv.causal_conv1d_update, jconv.causal_conv_transpose1d_update]
)
def test_lengths_leave_each_rows_own_state(rng, update, taps, stride, dilation, last):
    x, w = normal(rng, 4, 3, 4 * stride), normal(rng, 3, 3, taps)
    step = partial(update, weight=w, stride=stride, dilation=dilation, channels_last=last)
    _, state = step(to_layout(normal(rng, *x.shape), last), None)
    lengths = np.array([0, 1, 3, 4]) * (stride if update is jconv.causal_conv1d_update else 1)
    for before in (state, None):
        y, after = step(to_layout(x, last), before, lengths=lengths)
        assert_close(y, step(to_layout(x, last), before)[0])
        for row, length in enumerate(lengths):
            own = None if before is None else before[row : row + 1]
            np.testing.assert_allclose(
                after[row],
                step(to_layout(x[row : row + 1, :, :length], last), own)[1][0],
                atol=1e-5,
            )


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("weight", [(1024, 31), (1024, 1024, 3)])
@pytest.mark.parametrize("update", [False, True])
def test_segments_take_less_memory_than_the_input(weight, last, update):
    def run(x, w, ids):
        op = partial(jconv.causal_conv1d_update, state=None) if update else jconv.causal_conv1d
        return op(x, weight=w, segment_ids=ids, channels_last=last, activation="silu")

    shapes = [
        ((4, 8192, 1024) if last else (4, 1024, 8192), "f4"),
        (weight, "f4"),
        ((4, 8192), "i4"),
    ]
    memory = (
        jax.jit(run).lower(*(jax.ShapeDtypeStruct(*s) for s in shapes)).compile().memory_analysis()
    )
    assert memory.temp_size_in_bytes < 4 * 4 * 8192 * 1024


@pytest.mark.parametrize("activation", ["relu", jnp.sin])
def test_segments_in_blocks(rng, monkeypatch, activation):
    x, w, ids = normal(rng, 2, 3, 41), normal(rng, 2, 3, 3), np.sort(rng.integers(-1, 4, (2, 41)))

    def step(x, w):
        y, pullback = jax.vjp(
            partial(jconv.causal_conv1d, dilation=2, segment_ids=ids, activation=activation), x, w
        )
        return y, *pullback(y)

    whole = step(x, w)
    monkeypatch.setattr("jconv._src.ops.segments.BLOCK_BYTES", 250)
    jax.clear_caches()
    assert "scan" in str(jax.make_jaxpr(step)(x, w))
    assert_close(step(x, w), whole)
    jax.clear_caches()


def test_an_empty_chunk_gives_a_whole_models_first_state(rng):
    x, down, up = normal(rng, 2, 3, 24), normal(rng, 5, 3, 4), normal(rng, 5, 3, 5)

    def model(states, chunk):
        hidden, first = jconv.causal_conv1d_update(
            chunk, states[0], down, stride=2, activation="relu"
        )
        y, second = jconv.causal_conv_transpose1d_update(hidden, states[1], up, stride=2)
        return (first, second), y

    start, _ = model((None, None), x[..., :0])
    _, chunks = jax.lax.scan(model, start, np.stack(np.split(x, 6, -1)))
    hidden = jconv.causal_conv1d(x, down, stride=2, activation="relu")
    assert_close(np.concatenate(chunks, -1), jconv.causal_conv_transpose1d(hidden, up, stride=2))
