"""With sharded space, devices exchange borders and run the native kernels."""

import os
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import assert_close, normal
from harness import needs_native, run_python
from jax import lax
from jax.sharding import AxisType

import jconv

pytestmark = needs_native
SEEDS = os.environ.get("JCONV_HALOS", "0:6").split(":")


@pytest.mark.parametrize("kind", ["lax_convolution", "lax_pooling", "lax_resizing", "own_op"])
def test_random_programs_on_four_devices(kind):
    code = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    assert int(run_python(code, Path(__file__).with_name("sharded_space.py"), kind, *SEEDS)) > 1


def compiled(function, specs, *arrays, kind=AxisType.Auto):
    mesh = jax.make_mesh((2,), ("d",), (kind,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        placed = jax.device_put(arrays, specs)
        program = jax.jit(function).lower(*placed).compile()
        return program(*placed), program


def collectives(program):
    return sorted(re.findall(r" (all-[\w-]+|collective-permute)\(", program.as_text()))


def network(x, w):
    for stride in (1, 2, 1):
        x = jax.nn.relu(lax.conv(x, w, (stride,) * 3, "SAME"))
    return x


def with_gradients(x, w):
    y, pullback = jax.vjp(network, x, w)
    return y, *pullback(y)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("function", [network, with_gradients])
def test_a_volume_is_exchanged_as_under_lax(rng, function, kind):
    arrays = normal(rng, 1, 8, 48, 24, 24), normal(rng, 8, 8, 3, 3, 3) / 9
    (expected, plain), (found, own) = (
        compiled(line(function), (jax.P(None, None, "d"), jax.P()), *arrays, kind=kind)
        for line in (jax.jit, jconv.accelerate)
    )
    assert_close(found, expected, 1e-3)
    assert collectives(own) == collectives(plain) and "collective-permute" in collectives(own)
    assert own.as_text().count('target="jconv_native') == (3 if function is network else 9)
    for a, b in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim)


@pytest.mark.parametrize("function", [network, with_gradients])
def test_a_device_needs_no_more_memory_than_under_lax(function):
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "d")
    x, w = (
        jax.ShapeDtypeStruct(shape, "float32", sharding=jax.NamedSharding(mesh, spec))
        for shape, spec in [
            ((1, 8, 512, 512, 512), jax.P(None, None, "d")),
            ((8, 8, 3, 3, 3), jax.P()),
        ]
    )
    plain, own = (
        line(function).lower(x, w).compile().memory_analysis().temp_size_in_bytes
        for line in (jax.jit, jconv.accelerate)
    )
    assert own <= plain + (16 << 20)  # The kernels' scratch. A shard has 2 GB.


def test_sharded_input_channels_are_summed_before_the_activation(rng):
    x, w, bias = normal(rng, 2, 8, 30), normal(rng, 6, 8, 3), normal(rng, 6)
    specs = jax.P(None, "d"), jax.P(None, "d"), jax.P()
    y, program = compiled(lambda *a: jconv.conv(*a, activation="relu"), specs, x, w, bias)
    assert_close(y, np.maximum(oracle.conv(x, w, [1], [(0, 0)], [1]) + bias[:, None], 0))
    assert collectives(program) == ["all-reduce"] and "jconv_native" in program.as_text()


def test_without_kernels_the_operation_stays_as_it_is(rng):
    def depthwise(x, w):
        return lax.conv_general_dilated(x, w, (2, 2), "SAME", feature_group_count=8)

    arrays, specs = (
        (normal(rng, 1, 8, 32, 32), normal(rng, 8, 1, 3, 3)),
        (jax.P(None, None, "d"), jax.P()),
    )
    with jconv.options(native=False):
        (record,) = jconv.explain(jconv.accelerate(depthwise), *arrays)
        _, program = compiled(jconv.accelerate(depthwise), specs, *arrays)
    assert record.algorithm != "lax" and " convolution(" in program.as_text()
    assert collectives(program) == ["collective-permute"]


def test_a_causal_layer_stays_causal(rng):
    x, w = normal(rng, 1, 64, 4096), normal(rng, 64, 64, 7)
    changed = jnp.asarray(x).at[..., 3001:].multiply(1.5)
    before, after = (
        compiled(lambda x, w: jconv.conv(x, w, padding=6), (jax.P(None, None, "d"), jax.P()), a, w)[
            0
        ]
        for a in (x, changed)
    )
    np.testing.assert_array_equal(np.asarray(before)[..., :3001], np.asarray(after)[..., :3001])
