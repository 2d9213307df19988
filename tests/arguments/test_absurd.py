"""Values that would be changed silently, arguments of any type, and vast arguments."""

import inspect
import os
from functools import partial

import jax
import numpy as np
import oracle
import pytest
from cases import MODES, assert_close, normal, signal
from harness import needs_native, run_python

import jconv
from jconv import quant

X, W = np.ones((2, 4, 6), np.float32), np.ones((4, 4, 1), np.float32)
QX, QW = (quant.QArray(array.astype(np.int8), 1.0) for array in (X, W))


@pytest.mark.parametrize(
    "call",
    [
        lambda big: jconv.causal_conv1d(X, W, segment_ids=np.full((2, 6), big)),
        lambda big: jconv.causal_conv1d(X, W, segment_ids=[[big] * 6] * 2),
        lambda big: jconv.causal_conv1d_update(
            X, None, W, segment_ids=np.zeros((2, 6), int), state_segment_id=np.array([0, big])
        ),
        lambda big: jconv.onnx.pad(np.array([big]), [1, 1]),
        lambda big: jconv.onnx.pad(np.array([1]), [1, 1], np.int64(big)),
        lambda big: jconv.pad(np.array([[1]]), (1, 1), value=big),
        lambda big: jconv.unfold(np.array([[big]], np.uint64) * np.uint64(2), (1,)),
        lambda big: jconv.max_pool1d(np.array([[-big]]), 1),
        lambda big: jconv.conv(np.full(X.shape, big), W),
        lambda big: jconv.lax.conv_general_dilated(*[np.array([[[big]]])] * 2, (1,), "VALID"),
    ],
)
def test_an_integer_that_would_be_narrowed_is_refused(call):
    with pytest.raises(ValueError, match=r"^jconv.*jax_enable_x64"):
        call(3_000_000_000)
    with jax.enable_x64():
        call(3_000_000_000)


def test_wide_integers_keep_their_values():
    x, w, ids = signal(1, 2, 3, 4), signal(1, 1), np.full((1, 4), 3_000_000_000)
    assert jconv.causal_conv1d(x, w, segment_ids=ids.astype(np.uint32)).tolist() == [[[1, 3, 5, 7]]]
    assert jconv.pad(x, (1, 0), value=2**40)[0, 0, 0] == np.float32(2**40)
    y, _ = jconv.causal_conv1d_update(
        x, signal(9), w, segment_ids=np.zeros((1, 4), np.int8), state_segment_id=np.int32([256])
    )
    assert y.tolist() == [[[1, 3, 5, 7]]]
    with jax.enable_x64():
        assert jconv.causal_conv1d(x, w, segment_ids=ids).tolist() == [[[1, 3, 5, 7]]]
        assert jconv.onnx.pad(np.array([2**40]), [1, 0]).tolist() == [0, 2**40]


@pytest.mark.parametrize("stride", [True, (True,), 1 + 0j], ids=str)
def test_a_check_does_not_depend_on_earlier_calls(stride):
    for op in (partial(jconv.conv, X, W), partial(jconv.max_pool, X, 2)):
        op(stride=1), op(stride=(1,))
        with pytest.raises(TypeError, match="stride must be an integer"):
            op(stride=stride)


def test_tensors_and_none():
    assert quant.conv(QX, QW, out_scale=1.0, out_zero_point=None).zero_point == 0
    torch = pytest.importorskip("torch")
    y = jconv.conv(torch.ones(2, 4, 6), W, stride=torch.tensor([2]), groups=torch.tensor(1))
    assert y.shape == (2, 4, 3)


CALLS = {
    jconv.conv: (X, W),
    jconv.conv_transpose1d: (X, W),
    jconv.conv_grad_input: (X, W, 6),
    jconv.conv_transpose_grad_weight: (X, X, 1),
    jconv.conv_grad_bias: (X,),
    jconv.unfold: (X, (2,)),
    jconv.fold: (X, (7,), (2,)),
    jconv.pad: (X, (1, 1)),
    jconv.pad_grad: (X, (1, 1)),
    jconv.causal_conv1d: (X, W),
    jconv.causal_conv1d_update: (X, None, W),
    jconv.causal_conv_transpose1d_update: (X, None, W),
    jconv.max_pool1d: (X, 2),
    jconv.avg_pool: (X, 2),
    jconv.adaptive_avg_pool: (X, 2),
    quant.conv: (QX, QW),
    quant.quantize: (X,),
    quant.QArray: (QX.values, 1.0),
    jconv.signal.convolve: (X, W),
    jconv.signal.correlate2d: (X[0], W[0]),
    jconv.signal.upfirdn: (X[0, 0], X),
    jconv.signal.resample_poly: (X, 2, 3),
    jconv.ndimage.convolve: (X, W),
    jconv.ndimage.uniform_filter: (X,),
    jconv.ndimage.gaussian_filter: (X, 1),
    jconv.onnx.conv: (X, W),
    jconv.onnx.conv_transpose: (X, W),
    jconv.onnx.col2im: (X, [7], [2]),
    jconv.onnx.pad: (X, [0, 0, 1] * 2),
    jconv.onnx.conv_integer: (QX.values, QW.values),
    jconv.onnx.causal_conv_with_state: (X, W[:, :1]),
}


@pytest.mark.parametrize("function", CALLS, ids=lambda f: f"{f.__module__}.{f.__name__}")
def test_any_argument_works_or_is_refused_in_jconvs_words(function):
    keys = jax.random.split(jax.random.key(0), X.shape)
    junk = [
        None,
        "text",
        b"\xff",
        {},
        [],
        [[1], [1, 2]],
        1.5,
        -1,
        10**30,
        object(),
        keys,
        np.array(["a"]),
        QX,
    ]
    signature, strange = inspect.signature(function), []
    for name in signature.parameters:
        for value in junk:
            arguments = {**signature.bind(*CALLS[function]).arguments, name: value}
            try:
                jax.eval_shape(partial(function, **arguments))
            except Exception as error:
                if not (
                    isinstance(error, TypeError | ValueError) and str(error).startswith("jconv")
                ):
                    strange.append(f"{name}={value!r:.20}: {error!r:.80}")
    assert not strange, "\n".join(strange)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("stride", "padding", "dilation"),
    [(9001, (9000, 9005), 1), (1, (9000, 9000), 9000), (30000, (1, 0), 2)],
)
def test_windows_that_lie_far_apart(rng, stride, padding, dilation, mode):
    x, w = normal(rng, 2, 2, 6, 4), normal(rng, 3, 2, 3, 2)
    window = {
        "stride": (stride, 1),
        "padding": (padding, (1, 1)),
        "dilation": (dilation, 1),
        "padding_mode": mode,
    }
    expected = oracle.conv(x, w, **window)
    y, pullback = jax.vjp(partial(jconv.conv, **window), x, w)
    assert_close(y, expected)
    dx, dw = (
        oracle.data_grad(y, w, x.shape[2:], **window),
        oracle.weight_grad(x, y, (3, 2), **window),
    )
    assert_close((*pullback(y), jconv.conv_grad_input(y, w, x.shape[2:], **window)), (dx, dw, dx))
    assert jconv.explain(jconv.conv, x, w, **window)[0].shapes[0][2] == 3 * y.shape[2]
    columns = jconv.unfold(x, (3, 2), **window, keep_grid=True)
    np.testing.assert_array_equal(columns, oracle.unfold(x, (3, 2), **window))
    assert_close(
        jconv.fold(columns, (6, 4), (3, 2), **window),
        oracle.fold(columns, (6, 4), (3, 2), **window),
    )
    qx, qw = quant.quantize(x, 0.05, 7), quant.quantize(w, 0.05, 0)
    sums = oracle.conv(np.int32(qx.values) - 7, qw.values, **window)
    np.testing.assert_array_equal(quant.conv(qx, qw, **window).values, sums)


CAPPED = """
    import resource, signal, numpy as np, jax, jconv
    ones = lambda *shape: np.ones(shape, np.float32)
    jconv.conv(ones(1, 1, 3), ones(1, 1, 3)).block_until_ready()
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 2**32,) * 2)
    signal.alarm(240)
"""


@needs_native  # For Linux's limits.
@pytest.mark.parametrize("native", "01")
def test_time_and_memory_follow_the_arrays(native):
    code = """
    x, w, vast = ones(1, 32, 16), ones(32, 32, 3), 10**9
    q = jconv.quant.quantize
    calls = [
        lambda x: jconv.conv_transpose(x[:, :2, :1], ones(2, 2, 3), stride=vast // 10),
        lambda x: jconv.conv(x, w, stride=vast),
        lambda x: jconv.conv(x, w, stride=vast, padding=vast, padding_mode="reflect"),
        lambda x: jconv.conv(x, w, dilation=vast, padding="same"),
        lambda x: jconv.conv_transpose(x[..., :2], w, stride=vast, padding=[(vast, 0)]),
        lambda x: jconv.causal_conv1d(x, w, dilation=vast),
        lambda x: jconv.fold(jconv.unfold(x, (3,), stride=vast), (16,), (3,), stride=vast),
        lambda x: jconv.max_pool(x, 3, vast) + jconv.avg_pool(x, 3, vast),
        lambda x: jconv.lax.conv_general_dilated(x, w, (vast,), "VALID"),
        lambda x: jconv.quant.conv(q(x), q(w), stride=vast, padding=vast).dequantize(),
    ]
    print([round(float(jax.value_and_grad(lambda x: call(x).max())(x)[0])) for call in calls])
    """
    assert (
        run_python(CAPPED + code, JCONV_NATIVE=native, MALLOC_ARENA_MAX="1")
        == "[2, 96, 96, 32, 32, 32, 1, 2, 96, 96]"
    )


@needs_native
def test_a_result_beyond_the_limit_is_refused():
    code = """
    x, w, vast = ones(2, 8, 12, 12), ones(8, 8, 3, 3), 10**9
    calls = [
        ("padding", lambda: jconv.conv(x, w, padding=vast)),
        ("padding", lambda: jconv.conv(x, w, padding=vast, padding_mode="edge")),
        ("stride", lambda: jconv.conv_transpose(x, w, stride=vast)),
        ("padding", lambda: jconv.pad(x, [(vast, vast)] * 2)),
        ("padding", lambda: jconv.unfold(x, 3, padding=vast)),
        ("output_size", lambda: jconv.adaptive_avg_pool(x, vast)),
        ("dilation", lambda: jconv.causal_conv1d_update(x[0], None, ones(12, 999), dilation=vast)),
        ("padding", lambda: jconv.lax.conv_general_dilated(x, w, (1, 1), [(vast, vast)] * 2)),
        ("padding", lambda: jconv.onnx.conv(x, w, pads=[vast] * 4)),
    ]
    for name, call in calls:
        try:
            call()
        except ValueError as error:
            assert "2**40" in str(error) and name in str(error), error
            print(end=".")
    """
    assert run_python(CAPPED + code, MALLOC_ARENA_MAX="1") == "." * 9


@needs_native
def test_a_new_length_holds_no_more_memory_maps_than_with_lax():
    code = """
    import sys, numpy as np, jax, jconv
    w, count = np.ones((128, 128, 7), np.float32), int(sys.argv[1])
    plain = jax.jit(lambda x: jax.lax.conv_general_dilated(x, w, (1,), [(9, 9)], None, (3,)))
    for op in (lambda x: jconv.conv(x, w, padding=9, dilation=3), plain):
        maps = []
        for length in range(300, 310 + count):
            op(np.ones((1, 128, length), np.float32)).block_until_ready()
            maps.append(len(open("/proc/self/maps").readlines()))
        print((maps[-1] - maps[9]) / count)
    """
    ours, theirs = map(float, run_python(code, os.environ.get("JCONV_LENGTHS", 20)).split())
    assert ours <= theirs
