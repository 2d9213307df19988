"""What the compiler takes over and what it leaves, on each platform."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close, normal
from compiled import compiled_text, lax_ops
from harness import needs_native, run_python
from jax import lax

import jconv
from jconv._src.compat.primitives import Lowering
from jconv._src.graph.compiler import Compilation
from jconv._src.graph.graph import Graph

pytestmark = needs_native


def conv(x, w):
    return lax.conv(x, w, (1, 1), "SAME")


def layer(x, w):
    return jax.nn.relu(conv(x, w) + w[None, :, 0, :1, :1])


def training(function):
    def step(*arrays):
        y, pullback = jax.vjp(function, *arrays)
        return y, *pullback(jnp.cos(y))

    return step


def text_of(function, *arrays, platform="cpu"):
    traced = jax.jit(lambda *arrays: function(*arrays)).trace(*arrays)
    return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.fixture
def arrays(rng):
    return normal(rng, 2, 8, 6, 6), normal(rng, 8, 8, 3, 3) / 8


@pytest.fixture(params=["accelerate", "enable"])
def line(request):
    if request.param == "enable":
        jconv.enable()
    yield jconv.accelerate if request.param == "accelerate" else lambda function: function
    jconv.disable()


def test_both_lines_give_one_program(arrays):
    step = training(lambda x, w: layer(layer(x, w), w))
    texts = [text_of(jconv.accelerate(step), *arrays)]
    jconv.enable()
    try:
        texts.append(text_of(step, *arrays))
    finally:
        jconv.disable()
    assert texts[0] == texts[1] and texts[0].count("jconv_native") >= 4


def test_a_program_without_work_is_untouched(arrays):
    def function(x, w):
        with jconv.options(algorithm="matmul"):
            return lax.scan(lambda x, _: (jax.nn.gelu(x) * w.sum(), None), x, length=2)[0]

    plain = text_of(training(function), *arrays)
    assert text_of(training(jconv.accelerate(function)), *arrays) == plain
    jconv.enable()
    try:
        assert text_of(training(function), *arrays) == plain and "jconv" not in plain
    finally:
        jconv.disable()


def test_only_what_is_marked_is_taken(arrays):
    def model(x, w):
        return conv(jconv.accelerate(conv)(x, w), w)

    assert len(lax_ops(training(model), *arrays)) == 3
    assert len(jconv.explain(training(model), *arrays)) == 3


def test_a_transposing_broadcast_is_no_reshape(line, rng):
    def model(x, w):
        return jax.nn.relu(lax.broadcast_in_dim(conv(x, w), (1, 1, 8, 6, 6), (1, 2, 4, 3)))

    x, w = normal(rng, 1, 8, 6, 6), normal(rng, 8, 8, 3, 3)
    expected = np.maximum(jconv.conv(x, w, padding=1, algorithm="lax"), 0).swapaxes(2, 3)[None]
    assert_close(jax.jit(line(model))(x, w), expected)
    assert not lax_ops(line(model), x, w)


@pytest.mark.parametrize("transform", [training, partial(jax.vmap, in_axes=(None, None, 0))])
def test_an_operand_that_only_a_backward_rule_reads(arrays, transform):
    reverse = jax.custom_vjp(lambda y, scale: y)
    reverse.defvjp(lambda y, scale: (y, scale), lambda scale, dy: (-scale.sum() * dy, None))

    def model(x, w, scale):
        return reverse(layer(x, w), 2 * scale)

    operands, fast = (*arrays, jnp.ones(2)), transform(jconv.accelerate(model))
    assert_close(fast(*operands), transform(model)(*operands), 5e-5)
    assert not lax_ops(fast, *operands)


def test_equal_convolutions_run_once(line, arrays):
    def model(x, w):
        return jax.nn.relu(conv(x, w)), jnp.tanh(conv(x, w))

    assert len(jconv.explain(line(model), *arrays)) == 1


def test_constants_that_differ_only_in_their_last_digits(line, arrays):
    def model(x, w):
        y = conv(x, w)
        return y * np.array(1.0), y * np.array(1 + 1e-12)

    with jax.enable_x64():
        first, second = jax.jit(line(model))(*(array.astype(np.float64) for array in arrays))
    assert not np.array_equal(first, second)


def test_references_and_effects(line, arrays):
    def model(x, w):
        total = jax.new_ref(jnp.zeros_like(x))

        def add(x, _):
            total[...] += jax.jit(layer)(x, w)
            jax.debug.callback(seen.append, total[...].sum(), ordered=True)
            return -x, None

        lax.scan(add, x, length=2)
        return total[...]

    (x, w), seen = arrays, []
    expected = layer(x, w) + layer(-x, w)
    assert_close(jax.jit(line(model))(x, w), expected)
    jax.effects_barrier()
    assert_close(seen[1], expected.sum())
    assert not lax_ops(line(model), x, w)


def test_an_export_with_a_symbolic_number_of_steps(arrays):
    def model(xs, w):
        return lax.map(lambda x: layer(x, w), xs)

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 2, 8, 6, 6"), np.float32)
    exported, xs = jax.export.export(jconv.accelerate(model))(spec, arrays[1]), arrays[0][None]
    assert not re.search("jconv_native|frontend_attributes", exported.mlir_module())
    assert_close(exported.call(xs, arrays[1]), model(xs, arrays[1]))


def test_a_region_takes_no_more_operands_than_a_call_has_buffers(line, arrays, rng):
    def model(x, w, *shifts):
        return sum(shifts, conv(x, w))

    operands = *arrays, *normal(rng, 40, 2, 8, 6, 6)
    assert_close(jax.jit(line(model))(*operands), model(*operands))
    (call,) = re.findall(r"custom_call @jconv_native\w*\((.*?)\)", text_of(line(model), *operands))
    assert call.count("%") == 29


def test_an_operator_in_a_linear_solve(line, arrays):
    def solve(x, w):
        return jax.scipy.sparse.linalg.bicgstab(lambda x: 4 * x + conv(x, w), x, maxiter=30)[0]

    x, w = np.tile(arrays[0], (1, 1, 4, 4)), arrays[1]
    solution = jax.jit(line(solve))(x, w)
    assert_close(4 * solution + conv(solution, w), x, 1e-4)
    assert not lax_ops(line(solve), x, w)


def test_options_inside_a_jit_and_in_its_gradient(line, arrays):
    def model(x, w):
        with jconv.options(algorithm="matmul"):
            x = jax.jit(conv)(x, w)
        return conv(x, w)

    algorithms = [r.algorithm == "matmul" for r in jconv.explain(training(line(model)), *arrays)]
    assert algorithms[:2] == [True, False] and sum(algorithms) == 3
    assert "frontend_attributes" not in text_of(training(line(model)), *arrays)


@pytest.mark.parametrize("placed_by", ["arguments", "a constraint", "shard_map"])
def test_a_sharded_batch_stays_native(line, arrays, placed_by):
    mesh = jax.sharding.Mesh(jax.devices()[:2], "a")
    split = jax.NamedSharding(mesh, jax.P("a"))
    model = {
        "arguments": layer,
        "a constraint": lambda x, w: layer(lax.with_sharding_constraint(x, split), w),
        "shard_map": jax.shard_map(
            layer, mesh=mesh, in_specs=(jax.P("a"), jax.P()), out_specs=jax.P("a")
        ),
    }[placed_by]
    x, w = arrays
    x = jax.device_put(x, split) if placed_by == "arguments" else x
    step = training(line(model))
    assert_close(jax.jit(step)(x, w), training(layer)(*arrays), 5e-5)
    text = compiled_text(step, x, w)
    assert text.count('target="jconv_native') == 3 and "all-gather" not in text


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_so_it_does_under_a_mesh_that_is_set(line, arrays, kind):
    def model(x, w):
        y = layer(x, w)
        return lax.reduce_window(y, -np.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")

    def step(x, w):
        place = jax.reshard if kind.name == "Explicit" else lax.with_sharding_constraint
        return training(line(model))(place(x, jax.P("a")), place(w, jax.P()))

    operands = np.tile(arrays[0], (1, 1, 4, 4)), arrays[1]
    expected = training(model)(*operands)
    with jax.set_mesh(jax.make_mesh((2,), ("a",), (kind,), devices=jax.devices("cpu"))):
        assert_close(jax.jit(step)(*operands), expected, 5e-5)
        text = compiled_text(step, *operands)
    assert text.count('target="jconv_native') > 3 and "all-gather" not in text


def test_two_meshes_in_one_program_are_left_to_xla(line, arrays):
    meshes = [jax.sharding.Mesh(jax.devices()[:2], name) for name in "ab"]
    x = jax.device_put(arrays[0], jax.NamedSharding(meshes[0], jax.P("a")))
    w = jax.device_put(arrays[1], jax.NamedSharding(meshes[1], jax.P()))
    assert_close(jax.jit(training(line(layer)))(x, w), training(layer)(*arrays), 5e-5)


def scanned(step):
    return lambda x: lax.scan(lambda x, _: (step(x), None), x, length=10_000)[0]


TAPS = np.full((2, 2, 3), 1 / 6, np.float32)
TINY_STEPS = {
    "conv": lambda x: lax.conv(x, TAPS, (1,), "SAME"),
    "pool": lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 1, 3), (1, 1, 1), "SAME"),
    "own conv": lambda x: jconv.conv(x, TAPS, padding=1),
    "own pool": lambda x: jconv.max_pool(x, 3, 1, 1),
}


@pytest.mark.parametrize("name", TINY_STEPS)
def test_a_tiny_op_in_a_loop_stays_with_xla(name):
    x, step = np.ones((1, 2, 16), np.float32), TINY_STEPS[name]
    line = (lambda function: function) if "own" in name else jconv.accelerate
    (once,), (looped,) = (jconv.explain(line(f), x) for f in (step, scanned(step)))
    assert (once.backend, looped.backend) == ("native", "xla") and "cheaper" in looped.reason
    assert "jconv_native" not in text_of(line(scanned(step)), x)
    assert (
        jconv.explain(line(scanned(step)), np.ones((64, 2, 4096), np.float32))[0].backend
        == "native"
    )


@pytest.mark.parametrize("channels_last", [False, True])
def test_the_gradient_of_sums_that_tile_the_image_is_a_broadcast(rng, channels_last):
    shape = (1, 301, 200, 2) if channels_last else (1, 2, 301, 200)
    pool = partial(jconv.avg_pool, kernel_size=(3, 2), padding=(1, 0), channels_last=channels_last)
    step, x = training(partial(pool, count_include_pad=False, ceil_mode=True)), normal(rng, *shape)
    assert jconv.explain(step, x)[1].algorithm == "repeat"
    with jconv.options(native=False):
        expected = step(x)
    assert_close(step(x), expected)


def on_a_gpu(x_shape, w_shape, **options):
    """For the layer and its two gradients, whether `accelerate` changes the program."""
    options = {"window_strides": [1] * (len(x_shape) - 2), "padding": "SAME"} | options
    step = training(partial(lax.conv_general_dilated, **options))
    arrays = [jax.ShapeDtypeStruct(shape, np.float32) for shape in (x_shape, w_shape)]
    changes = []
    for index in range(3):

        def one(x, w, index=index):
            return step(x, w)[index]

        ours, plain = (text_of(f, *arrays, platform="cuda") for f in (jconv.accelerate(one), one))
        assert "stablehlo.while" not in ours and "jconv_native" not in ours
        changes.append(ours != plain)
    return changes


@pytest.mark.parametrize(
    ("x", "w", "options", "changes"),
    [
        ((2, 64, 32, 32), (64, 64, 3, 3), {}, "---"),
        ((2, 64, 32, 32), (64, 64, 3, 3), {"window_strides": (2, 2)}, "---"),
        ((2, 64, 32, 32), (64, 2, 3, 3), {"feature_group_count": 32}, "---"),
        ((2, 16, 32, 32), (16, 1, 31, 31), {"feature_group_count": 16}, "---"),
        ((2, 16, 32, 32), (16, 1, 9, 9), {"feature_group_count": 16}, "---"),
        ((2, 4, 5, 5, 5, 5), (4, 4, 3, 3, 3, 3), {}, "---"),
        ((2, 16, 32, 32), (16, 1, 7, 7), {"feature_group_count": 16}, "-xx"),
        (
            (2, 16, 32, 32),
            (16, 1, 3, 3),
            {"feature_group_count": 16, "rhs_dilation": (2, 2)},
            "xxx",
        ),
        ((2, 3, 64, 64), (96, 3, 16, 16), {"window_strides": (16, 16)}, "-x-"),
        ((2, 64, 256), (64, 64, 8), {"window_strides": (4,)}, "-x-"),
    ],
)
def test_on_a_gpu_only_the_cliffs_change(x, w, options, changes):
    assert on_a_gpu(x, w, **options) == [mark == "x" for mark in changes]


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_enable_changes_nothing_on_an_accelerator(arrays, platform):
    def model(x, w):
        y = lax.conv_general_dilated(layer(x, w), w[:, :1], (1, 1), "SAME", feature_group_count=8)
        return lax.reduce_window(y, -np.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")

    plain = text_of(training(model), *arrays, platform=platform)
    jconv.enable()
    try:
        assert text_of(training(model), *arrays, platform=platform) == plain
    finally:
        jconv.disable()


def test_without_the_private_name_both_lines_are_plain_jax():
    code = """
        import types, warnings
        import jax, numpy as np
        from jax._src.interpreters import mlir, pxla
        original = mlir.lower_jaxpr_to_module
        import jconv
        assert mlir.lower_jaxpr_to_module is original
        pxla.mlir = types.SimpleNamespace(**vars(mlir))
        del mlir.lower_jaxpr_to_module
        x, w = np.ones((1, 4, 9), "float32"), np.ones((4, 4, 3), "float32")
        with warnings.catch_warnings(record=True, action="always") as caught:
            jconv.enable()
            fast = jconv.accelerate(lambda x, w: jax.lax.conv(x, w, (1,), "VALID"))
            assert fast(x, w)[0, 0, 0] == jconv.conv(x, w)[0, 0, 0] == 12
            assert "jconv" not in fast.lower(x, w).as_text() and not jconv.explain(fast, x, w)
            assert "jconv_native" in jax.jit(jconv.conv).lower(x, w).as_text()
            jconv.disable()
        print(*(warning.message for warning in caught), sep="\\n")
    """
    (message,) = run_python(code).splitlines()
    assert "leave every program as it is" in message


def test_the_verifier_finds_a_broken_graph(arrays):
    program = Compilation([Lowering("cpu")]).run(
        jax.make_jaxpr(training(jconv.accelerate(layer)))(*arrays)
    )
    Graph.of(program).verify()
    for damage, message in [
        (lambda graph: graph.nodes.reverse(), "read too early"),
        (lambda graph: graph.nodes.append(graph.nodes[0]), "made twice"),
        (lambda graph: graph.outputs.reverse(), "an output is"),
    ]:
        damage(graph := Graph.of(program))
        with pytest.raises(AssertionError, match=message):
            graph.verify()


def test_a_plan_prints_as_a_few_lines(arrays):
    head, tiles, *steps = jconv.explain(jconv.conv, *arrays, algorithm="blocked")[
        0
    ].plan.splitlines()
    assert head == "blocked (native): named in the call" and "tiles of" in tiles
    assert [step.split()[0] for step in steps] == ["pack", "stage", "multiply", "store"]
