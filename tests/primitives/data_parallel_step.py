"""One of the two processes of test_sharding.py's training step: ADDRESS FOLDER RANK."""

import sys
from pathlib import Path

import jax
import numpy as np
from jax.sharding import NamedSharding

import jconv


def loss(w, x):
    return (jconv.conv_transpose(x, w, stride=2, padding=1) ** 2).sum()


if __name__ == "__main__":
    address, folder, rank = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    inputs, mesh = np.load(folder / "inputs.npz"), jax.make_mesh((2,), ("data",))
    x = jax.make_array_from_process_local_data(
        NamedSharding(mesh, jax.P("data")), np.split(inputs["x"], 2)[rank]
    )
    w = jax.make_array_from_process_local_data(NamedSharding(mesh, jax.P()), inputs["w"])
    with jax.set_mesh(mesh):
        w = jax.jit(lambda w, x: w - 0.01 * jax.grad(loss)(w, x))(w, x)
    np.save(folder / f"weight{rank}.npy", w.addressable_data(0))
    jax.distributed.shutdown()
