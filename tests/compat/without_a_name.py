"""Imports jconv once for each of some names, in a child process in which that name is missing.

An argument is `name:module,module:depth`, and each child prints what it found.
"""

import importlib
import os
import sys
import types
import warnings

import chex  # noqa: F401 - It must not miss a name itself.
import jax
import numpy as np

X, W = np.arange(10, dtype="f").reshape(1, 2, 5), np.ones((2, 2, 3), "f")


def plain(x, w):
    y = jax.nn.relu(jax.lax.conv(x, w, (1,), "SAME") + w[:, :1, 0])
    return jax.lax.reduce_window(y, -np.inf, jax.lax.max, (1, 1, 2), (1, 1, 2), "VALID").sum()


def check_values(jconv):
    def own(x, w):
        with jconv.options(algorithm=None):
            return jconv.max_pool(
                jconv.conv(x, w, w[:, 0, 0], padding=1, activation="relu"), 2
            ).sum()

    def step(loss):
        return jax.vmap(jax.value_and_grad(loss, (0, 1)), (0, None))(X[None], W)

    for loss in (own, jconv.accelerate(plain)):
        jax.tree.map(np.testing.assert_array_equal, step(loss), step(plain))
    scaled = jconv.accelerate(lambda x, scale: x * scale)
    assert [scaled(X, scale).max() for scale in (1.0, 2.0, 3.0, 4.0)] == [9, 18, 27, 36]


def child(name, modules, depth):
    real = {module: importlib.import_module(module) for module in modules.split(",")}
    assert any(name in vars(module) for module in real.values())
    for path, module in real.items():  # JAX's own code keeps the real one, which it needs.
        sys.modules[path] = types.ModuleType(path)
        vars(sys.modules[path]).update({n: v for n, v in vars(module).items() if n != name})
    if modules.startswith("llvmlite"):
        sys.modules["llvmlite"].binding = sys.modules[modules]
    import jconv

    sys.modules.update(real if modules.startswith("jax") else {})
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        if depth == "values":
            check_values(jconv)
        is_native = "jconv_native" in jax.jit(jconv.conv).lower(X, W).as_text()
    reports = [str(w.message) for w in said if "native back end" in str(w.message)]
    print(name, is_native, len(reports), all(name in text for text in reports), flush=True)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        if os.fork() == 0:
            child(*argument.split(":"))
            os._exit(0)
        assert os.wait()[1] == 0, argument
