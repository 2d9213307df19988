"""More than one device, more than one process, and export."""

import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import assert_close, normal
from jax import P
from jax.sharding import AxisType, NamedSharding

import jconv
from jconv import quant
from jconv._src.backends.native.runtime import host
from jconv._src.backends.xla import matmul
from jconv._src.core.target import Cpu


def quantized(op):
    def run(x, w):
        x, w = quant.quantize(x, 0.05, 3), quant.quantize(w, 0.05, 1)
        return op(x, w, stride=2, padding=1, out_scale=0.2).dequantize()

    return run


def patches(x, w):
    columns = jconv.unfold(x, (3,), padding=1, padding_mode="reflect") * w[0, 0, 0]
    return jconv.pad(jconv.fold(columns, (8,), (3,), padding=1, reduce="mean"), (1, 1), value=2.0)


def streaming(x, w):
    ids = (x[:, 0] > 0).astype(np.int32)
    y, state = jconv.causal_conv1d_update(x, None, w, segment_ids=ids)
    y, _ = jconv.causal_conv1d_update(y, state, w)
    return jconv.causal_conv_transpose1d_update(y, None, w, stride=2)[0]


OPS = {
    "matmul": lambda x, w: jconv.conv(x, w, w[:, 0, 0], padding=1, algorithm="matmul"),
    "lax": lambda x, w: jconv.conv_transpose(x, w, stride=2, padding="same", algorithm="lax"),
    "winograd": lambda x, w: jconv.conv(x, w, padding=1, algorithm="winograd"),
    "phases": lambda x, w: jconv.conv(x, w, stride=2, padding=1, algorithm="winograd"),
    "depthwise image": lambda x, w: jconv.conv(
        x.reshape(-1, 4, 2, 4), w[:, None, :3], padding=1, groups=4
    ),
    "transposed": lambda x, w: jconv.conv_transpose(
        x, w, stride=2, padding="same", activation=jnp.sin
    ),
    "depthwise": lambda x, w: jconv.conv(x, w[:, :1], padding=1, groups=4, padding_mode="wrap"),
    "vmapped": jax.vmap(lambda x, w: jconv.conv(x, w, padding=1), (0, None)),
    "interpolate": lambda x, w: jconv.interpolate(x * w[0, 0, 0], 13, mode="linear"),
    "grid_sample": lambda x, w: jconv.grid_sample(x, x[:, 0, :, None] * w[0, 0, 0]),
    "unpool": lambda x, w: jconv.max_unpool(
        *jconv.max_pool(x * w[0, 0, 0], 2, return_indices=True), 2
    ),
    "patches": patches,
    "streaming": streaming,
    "int8": quantized(quant.conv),
    "int8 transposed": quantized(quant.conv_transpose),
    "drop-in": lambda x, w: jconv.lax.conv_general_dilated(x, w, (1,), [(1, 2)], (2,)),
}
every_op = pytest.mark.parametrize("name", OPS)


def training(op):
    def step(x, w):
        y, pullback = jax.vjp(op, x, w)
        return y, *pullback(jnp.cos(y))

    return step


@pytest.fixture
def operands(rng):
    return normal(rng, 4, 4, 8), normal(rng, 4, 4, 3) / 2


def run_sharded(step, kind, spec, operands):
    mesh = jax.make_mesh((2,), ("d",), (kind,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        placed = jax.device_put(operands, (NamedSharding(mesh, spec), NamedSharding(mesh, P())))
        compiled = jax.jit(step).lower(*placed).compile()
        return compiled(*placed), compiled.as_text()


@every_op
def test_sharded_batch_needs_no_all_gather(operands, name):
    expected = jax.jit(training(OPS[name]))(*operands)
    manual = jax.shard_map(OPS[name], in_specs=(P("d"), P()), out_specs=P("d"))
    for kind, op in [
        (AxisType.Auto, OPS[name]),
        (AxisType.Explicit, OPS[name]),
        (AxisType.Auto, manual),
    ]:
        results, text = run_sharded(training(op), kind, P("d"), operands)
        assert_close(results, expected)
        assert "all-gather" not in text and not results[0].sharding.is_fully_replicated
        if name in ("winograd", "transposed", "depthwise") and isinstance(host.describe(), Cpu):
            assert text.count('custom_call_target="jconv_native') == 3


@pytest.mark.parametrize("name", ["matmul", "transposed", "depthwise", "patches", "int8"])
@pytest.mark.parametrize("spec", [P(None, "d"), P(None, None, "d")], ids=["channels", "space"])
def test_sharded_channels_and_space(operands, name, spec):
    expected = jax.jit(training(OPS[name]))(*operands)
    for kind in (AxisType.Auto, AxisType.Explicit):
        assert_close(run_sharded(training(OPS[name]), kind, spec, operands)[0], expected)


def test_tiles_keep_the_batch_sharded(rng):
    operands = normal(rng, 2, 16, 112, 112), normal(rng, 16, 16, 5, 5) / 20
    assert 25 * operands[0].nbytes > 2 * matmul.TILE_BYTES
    step = training(lambda x, w: jconv.conv(x, w, padding=2, algorithm="matmul"))
    results, text = run_sharded(step, AxisType.Auto, P("d"), operands)
    assert_close(results, jax.jit(step)(*operands))
    assert "while" in text and "all-gather" not in text


def test_explicit_weight_gradient_is_replicated(operands):
    def step(x, w):
        return jconv.conv_grad_weight(x, jconv.conv(x, w), 3)

    gradient, _ = run_sharded(step, AxisType.Explicit, P("d"), operands)
    assert gradient.sharding.is_fully_replicated
    assert_close(gradient, step(*operands))


@every_op
def test_export_with_a_symbolic_batch(operands, name):
    x, w = operands
    step = jax.jit(training(OPS[name]))
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4, 8"), x.dtype)
    exported = jax.export.export(step, platforms=["cpu", "cuda", "tpu"])(spec, w)
    assert_close(exported.call(x[:3], w), step(x[:3], w))


def test_a_step_across_two_processes(rng, tmp_path):
    x, w = normal(rng, 4, 2, 10), normal(rng, 2, 3, 4)
    np.savez(tmp_path / "inputs.npz", x=x, w=w)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, Path(__file__).with_name("distributed_step.py"), address, tmp_path]
    workers = [subprocess.Popen([*command, str(rank)]) for rank in range(2)]
    try:
        assert [worker.wait(timeout=180) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    window = ([2], [(1, 1)], [1])
    gradient = oracle.weight_grad(2 * oracle.conv_transpose(x, w, *window), x, (4,), *window)
    weights = list(map(np.load, tmp_path.glob("weight*.npy")))
    assert_close(weights, [w - 0.01 * gradient] * 8)
