"""Weights that are arguments are packed once, and no change to them is missed."""

import copy
import ctypes
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import assert_close, normal
from harness import cpu_with, needs_native
from jax import lax

import jconv
from jconv._src.backends.native import digests
from jconv._src.compat.arrays import owns_its_memory
from jconv._src.core import rates
from jconv._src.graph.preparing import shelf
from jconv._src.planning import choice

pytestmark = needs_native


def model(params, x):
    for w in params["kernels"]:
        x = jnp.tanh(lax.conv(x, w, (1, 1), "SAME") + params["shift"])
    return {"y": x}


plain = jax.jit(model)


def weights(rng):
    kernels = [jnp.array(normal(rng, 48, 48, 3, 3) / 20) for _ in range(2)]
    return {"kernels": kernels, "shift": jnp.float32(0.5)}


def aligned(values):
    """JAX shares the memory of such an array."""
    raw = np.empty(values.nbytes + 64, np.uint8)
    array = raw[-raw.ctypes.data % 64 :][: values.nbytes].view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


def held():
    gc.collect()
    return {id(array): array.nbytes for one in shelf._filled for array in one.packed}


@pytest.fixture
def packings(monkeypatch):
    """Grows by one whenever weights are packed."""
    found, fill = [], shelf.Shelf.fill
    monkeypatch.setattr(shelf, "_filled", type(shelf._filled)())
    monkeypatch.setattr(shelf.Shelf, "fill", lambda *args: found.append(fill(*args)))
    return found


@pytest.fixture
def x(rng):
    return jnp.array(normal(rng, 1, 48, 9, 9))


def test_they_are_packed_once_and_freed_with_the_arrays(rng, x, packings):
    traces, params = [], weights(rng)
    served = jconv.accelerate(lambda *args: traces.append(1) or model(*args))
    for step in range(3):
        params["shift"] = jnp.float32(step)
        assert_close(served(params, x + step), plain(params, x + step))
    assert len(traces) == len(packings) == 1 and len(held()) == 2
    del params
    assert not held()


def test_one_leaf_of_many_is_replaced(rng, x, packings):
    served, params = jconv.accelerate(model), weights(rng)
    for step in range(6):
        params["kernels"][step % 2] = None  # Its successor may get its address and its identity.
        params["kernels"][step % 2] = jnp.array(normal(rng, 48, 48, 3, 3) / 20)
        for _ in range(2):
            assert_close(served(params, x), plain(params, x))
    assert len(packings) == 6 and len(held()) == 2


def test_models_take_turns_on_several_threads(rng, x, packings):
    served, models = jconv.accelerate(model), [weights(rng) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda params: served(params, x), models * 6))
    assert_close(results, [plain(params, x) for params in models] * 6)
    assert len(held()) == 8


def test_weights_that_always_change_are_soon_left_alone(rng, x, packings):
    served = jconv.accelerate(model)
    for params in [weights(rng) for _ in range(6)]:
        first = served(params, x)
        assert_close(first, plain(params, x))
    assert len(packings) == 2
    np.testing.assert_array_equal(served(params, x)["y"], first["y"])
    assert len(packings) == 3


def test_a_training_step_packs_nothing(rng, x, packings):
    def loss(params, x):
        return (model(params, x)["y"] ** 2).sum()

    params, expected, served = weights(rng), jax.jit(jax.grad(loss)), jconv.accelerate(loss)
    for step in (jconv.accelerate(jax.grad(loss)), jax.grad(served)):
        for _ in range(2):
            assert_close(step(params, x), expected(params, x), 1e-4)
    assert not packings
    assert_close(served(params, x), loss(params, x))
    assert packings


def test_a_donated_weight_raises(rng, x, packings):
    served, params = jconv.accelerate(model), weights(rng)
    served(params, x)
    doubled = jax.jit(lambda p: jax.tree.map(lambda a: 2 * a, p), donate_argnums=0)(params)
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        served(params | {"shift": doubled["shift"]}, x)
    assert packings and not held()
    assert_close(served(doubled, x), plain(doubled, x))


SHARING = {
    "numpy": lambda a: a,
    "device_put": jax.device_put,
    "asarray": lambda a: jnp.asarray(a, jnp.float32),
    "dlpack": jnp.from_dlpack,
    "shard": lambda a: jax.device_put(a).addressable_shards[0].data,
    "put again": lambda a: jax.device_put(jnp.from_dlpack(a), jax.devices()[0]),
    "callback": lambda a: jax.make_array_from_callback(
        a.shape, jnp.zeros(()).sharding, lambda _: a
    ),
    "identity": lambda a: [(same := jax.jit(lambda a: a))(a), same(jax.device_put(a))][1],
    "copy": lambda a: copy.copy(jax.device_put(a)),
    "pickle": lambda a: pickle.loads(pickle.dumps(jax.device_put(a))),
}


@pytest.mark.parametrize("share", SHARING.values(), ids=SHARING)
def test_an_owner_writes_to_one_value(rng, x, share):
    served, params = jconv.accelerate(model), weights(rng)
    owner = aligned(np.asarray(params["kernels"][1]))
    params["kernels"][1] = share(owner)
    for step in range(7):
        assert_close(served(params, x), plain(params, x))
        owner[17, 5, 1, 2] += step % 3 > 0


def test_shared_memory_is_packed_anew_until_it_keeps_changing(rng, x, packings):
    served, params = jconv.accelerate(model), weights(rng)
    owner = aligned(np.asarray(params["kernels"][1]))
    params["kernels"][1] = jnp.from_dlpack(owner)
    for factor, count in [(1, 1), (1, 1), (-1, 2), (1, 2), (-1, 3), (-1, 4), (-1, 4), (-1, 4)]:
        owner *= factor
        assert_close(served(params, x), plain(params, x))
        assert len(packings) == count


@pytest.mark.parametrize("size", [1, 255, 256, 1001, 3 * digests.TASK_BYTES + 77])
def test_a_digest_sees_every_byte(rng, size):
    values = rng.integers(0, 256, size, np.uint8)
    seen = {digests.digest_of(values), digests.digest_of(values)}
    places = {0, size - 1, *rng.integers(0, size, 40).tolist()}
    for place in places:
        values[place] ^= 1 << int(rng.integers(8))
        seen.add(digests.digest_of(values))
    assert len(seen) == 1 + len(places)


def writable(view):
    return np.ctypeslib.as_array(view.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), view.shape)


@pytest.mark.parametrize("calls_before", [0, 2])
@pytest.mark.parametrize("alias", [lambda w: w, lambda w: w.addressable_shards[0].data])
def test_a_borrower_writes_to_one_value(rng, x, alias, calls_before, packings):
    served, params = jconv.accelerate(model), weights(rng)
    for _ in range(calls_before):
        served(params, x)
    borrowed = np.from_dlpack(alias(params["kernels"][1]))
    for step in range(5):
        writable(borrowed)[17, 5, 1, 2] += step % 2 == 0
        assert_close(served(params, x), plain(params, x))
    assert len(packings) > 1


def test_an_optimizer_updates_a_read_only_view(rng, x, packings):
    served, params = jconv.accelerate(model), weights(rng)
    served(params, x)
    writable(np.asarray(params["kernels"][1]))[:] *= 0.5
    assert_close(served(params, x), plain(params, x))
    assert len(packings) == 2


def test_the_same_arrays_under_other_settings(rng, x, packings):
    def scaled(params, x):
        return model(params, x)["y"] * (2 if jax.config.jax_enable_x64 else 1)

    served, params = jconv.accelerate(scaled), weights(rng)
    for is_wide in (False, False, True, True, False):
        with jax.enable_x64(is_wide):
            assert_close(served(params, x), plain(params, x)["y"] * (1 + is_wide))
    assert packings


def test_what_programs_make_is_their_own():
    key, values = jax.random.key(0), np.ones((3, 3), np.float32)
    for _ in range(2):  # A second call takes jit's fast path.
        made = [jnp.array(values), jax.random.normal(key, (3,)), jnp.ones(3) * 2]
        made += [jax.nn.initializers.lecun_normal()(key, (3, 3)), jax.jit(jnp.sin)(values)]
        assert all(map(owns_its_memory, made))


def test_a_reference_is_written_in_place(rng, x):
    w = weights(rng)["kernels"][0]
    reference = jax.new_ref(w)
    served = jconv.accelerate(lambda ref, x: lax.conv(x, ref[...], (1, 1), "SAME"))
    first = served(reference, x)
    reference[...] *= 2
    assert_close(served(reference, x), 2 * first)


def test_another_shape_shares_the_copy(rng, x, packings):
    served, params = jconv.accelerate(model), weights(rng)
    with jconv.options(algorithm="blocked"):
        for data in (x, x[:, :, 1:]):
            assert_close(served(params, data), plain(params, data))
    assert len(packings) == len(held()) == 2


def test_all_shapes_together_keep_to_the_budget(rng, x, packings, monkeypatch):
    served, params = jconv.accelerate(model), weights(rng)
    size = sum(w.nbytes for w in params["kernels"])
    monkeypatch.setattr(rates, "packing_budget", lambda weights: 3 * weights)
    for algorithm in ("blocked", "winograd"):
        with jconv.options(algorithm=algorithm):
            data = jnp.tile(x, (1, 1, 4, 4))
            assert_close(served(params, data), plain(params, data))
    assert len(packings) == 2 and size <= sum(held().values()) < 2 * size


def test_the_work_that_leads_to_a_weight_and_constants(rng, x, packings):
    v, fixed = weights(rng)["kernels"]

    def normed(v, gain, x):
        w = gain * v / jnp.sqrt((v * v).sum((1, 2, 3), keepdims=True))
        return model({"kernels": [w, fixed], "shift": 0}, x)

    served = jconv.accelerate(normed)
    for gain in (jnp.ones(()) + 1, jnp.ones(()) + 2):
        for _ in range(2):
            assert_close(served(v, gain, x), normed(v, gain, x))
    assert len(packings) == 2


@pytest.mark.parametrize("op", [jconv.conv2d, jconv.conv_transpose2d])
def test_an_eager_op(rng, x, op, packings):
    w, bias = weights(rng)["kernels"][0], jnp.array(normal(rng, 48))
    with jconv.options(native=False):
        expected = op(x, w, bias, activation="relu")
    for _ in range(3):
        assert_close(op(x, w, bias, activation="relu"), expected)
    assert len(packings) == 1
    assert_close(op(x, 2 * w, 2 * bias, activation="relu"), 2 * expected)


@pytest.mark.parametrize("sums_bytes", [False, True])
@pytest.mark.parametrize("zero_point", [0, 3])
def test_integers(rng, zero_point, sums_bytes, packings, monkeypatch):
    monkeypatch.setattr(choice, "native_cpu", lambda _: cpu_with(8, sums_bytes=sums_bytes))
    x, w = (
        rng.integers(-128, 128, s, np.int8) for s in [(1, 70, 6, 6), (66 + sums_bytes, 70, 3, 3)]
    )
    window = {"stride": (1, 1), "dilation": (1, 1), "padding": ((1, 1),) * 2, "groups": 1}
    expected = oracle.conv(x + 5.0, w - float(zero_point), **window)
    x, w = jconv.quant.QArray(x, 1.0, -5), jconv.quant.QArray(jnp.array(w), 1.0, zero_point)
    served = jconv.accelerate(lambda x, w: jconv.quant.conv(x, w, padding=1))
    for _ in range(2):
        np.testing.assert_array_equal(served(x, w).values, expected)
    assert len(packings) == 1
    np.testing.assert_array_equal(jconv.accelerate(lambda x: served(x, w))(x).values, expected)


@pytest.mark.parametrize("seed", range(10))
def test_packing_beforehand_changes_no_bit(seed, packings):
    rng = np.random.default_rng(seed)
    kernel, stride, size, batch = map(int, rng.integers([1, 1, 5, 1], [4, 3, 30, 4]))
    inputs, outputs = map(int, rng.integers(96, 700 // kernel, 2))
    x, w = normal(rng, batch, size, size, inputs), normal(rng, kernel, kernel, inputs, outputs)
    op = jconv.conv_transpose if seed % 3 == 0 else jconv.conv
    layer = partial(op, stride=stride, channels_last=True, weight_layout="KIO")
    served = jconv.accelerate(lambda x, w: layer(x, w))
    np.testing.assert_array_equal(served(x, w), served(x, jnp.array(w)))
    assert len(packings) == 1


@pytest.mark.parametrize("way", ["argument", "constraint"])
def test_several_devices_pack_for_themselves(rng, x, way, packings):
    mesh = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Auto,))
    params, x = weights(rng), jnp.concatenate([x, -x])
    sharding, expected = jax.NamedSharding(mesh, jax.P("batch")), plain(params, x)
    if way == "argument":
        result = jconv.accelerate(model)(params, jax.device_put(x, sharding))
    else:
        constrained = partial(lax.with_sharding_constraint, shardings=sharding)
        result = jconv.accelerate(lambda params, x: model(params, constrained(x)))(params, x)
    assert_close(result, expected)
    assert not packings and not result["y"].is_fully_replicated


def test_debugging_sees_the_plain_program(rng, x, packings):
    served, params = jconv.accelerate(model), weights(rng)
    with jax.disable_jit():
        assert_close(served(params, x), plain(params, x))
    with jax.debug_nans(), pytest.raises(FloatingPointError):
        served(params, x.at[0, 0, 0, 0].set(np.nan))
    assert not packings
    assert_close(served(params, x), plain(params, x))
    assert_close(served(params, x), plain(params, x))
    assert packings
