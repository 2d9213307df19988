"""One of the two processes of test_sharding.py's training step: ADDRESS FOLDER RANK."""

import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np
from jax.sharding import NamedSharding

import jconv
from jconv._src.backends.native.runtime import host


def own_loss(w, x):
    return (jconv.conv_transpose(x, w, stride=2, padding=1) ** 2).sum()


def loss_in_lax(w, x):
    kernel = w[..., ::-1].swapaxes(0, 1)
    return (jax.lax.conv_general_dilated(x, kernel, (1,), [(2, 2)], (2,)) ** 2).sum()


def updated(loss, w, x):
    return w - 0.01 * jax.grad(loss)(w, x)


if __name__ == "__main__":
    address, folder, rank = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    inputs, mesh = np.load(folder / "inputs.npz"), jax.make_mesh((2,), ("data",))
    w = jax.make_array_from_process_local_data(NamedSharding(mesh, jax.P()), inputs["w"])
    for axis in (0, 2):  # The batch, and space.
        sharding = NamedSharding(mesh, jax.P(*[None] * axis, "data"))
        x = jax.make_array_from_process_local_data(sharding, np.split(inputs["x"], 2, axis)[rank])
        for index, loss in enumerate([own_loss, jconv.accelerate(loss_in_lax)]):
            with jax.set_mesh(mesh):
                step = jax.jit(partial(updated, loss)).lower(w, x).compile()
            text = step.as_text()
            assert "all-gather" not in text and ("collective-permute" in text) == (axis == 2)
            assert ("jconv_native" in text) == (not isinstance(host.describe(), str))
            np.save(folder / f"weight{rank}{axis}{index}.npy", step(w, x).addressable_data(0))
    jax.distributed.shutdown()
