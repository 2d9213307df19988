"""What a user may have stored with a release, and the results that it gives.

To write the fixtures of a format, run this file with that release importable:
`python stored_values.py FOLDER`.
"""

import pickle
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np

import jconv
from jconv import quant


def ramp(*shape):
    return (np.arange(np.prod(shape), dtype=np.float32).reshape(shape) % 7 - 3) / 4


IMAGE, KERNEL = ramp(1, 2, 5, 4), ramp(2, 2, 3, 2)
CHUNK, TAPS = ramp(2, 2, 4), ramp(2, 2, 5)
UPDATES = {
    "conv_state": partial(jconv.causal_conv1d_update, weight=TAPS, dilation=2),
    "transposed_state": partial(jconv.causal_conv_transpose1d_update, weight=TAPS, stride=2),
}


def objects():
    return {
        "qarray": quant.quantize(KERNEL, axis=0),
        "fixed_point": quant.FixedPoint.from_scale(0.1),
        "clip": jconv.Clip(-0.5, 1),
        "leaky_relu": jconv.LeakyRelu(0.25),
        "explanation": jconv.explain(jconv.conv, IMAGE, KERNEL, algorithm="lax"),
        "partial": partial(jconv.conv2d, stride=2),
        "functions": [
            getattr(module, name)
            for module in (jconv, quant, jconv.lax, jconv.onnx)
            for name in module.__all__
            if callable(getattr(module, name))
        ],
        **{name: np.asarray(update(CHUNK, None)[1]) for name, update in UPDATES.items()},
    }


def results(stored):
    return {
        "qarray": jconv.conv(IMAGE, stored["qarray"]),
        "fixed_point": stored["fixed_point"].apply(np.int32([14, 15, -1000])),
        "clip": jconv.conv(IMAGE, KERNEL, activation=stored["clip"]),
        "leaky_relu": jconv.conv(IMAGE, KERNEL, activation=stored["leaky_relu"]),
        "partial": stored["partial"](IMAGE, KERNEL),
        **{name: update(CHUNK, stored[name])[0] for name, update in UPDATES.items()},
    }


def flax_layers():
    """For each layer: its first parameters, and a function of parameters that applies it."""
    from flax import nnx

    import jconv.linen
    import jconv.nnx

    x = np.moveaxis(IMAGE, 1, -1)
    grouped = {"kernel_size": (3, 2), "strides": 2, "feature_group_count": 2}
    grouped["bias_init"] = jax.nn.initializers.normal(1.0)

    def apply_nnx(layer, parameters):
        graph, state = nnx.split(layer)
        nnx.replace_by_pure_dict(state, parameters)
        return nnx.merge(graph, state)(x)

    for name in ("Conv", "ConvTranspose"):
        layer = getattr(jconv.linen, name)(4, **grouped)
        yield f"linen.{name}", layer.init(jax.random.key(0), x), partial(layer.apply, inputs=x)
        layer = getattr(jconv.nnx, name)(2, 4, **grouped, rngs=nnx.Rngs(0))
        yield f"nnx.{name}", nnx.to_pure_dict(nnx.state(layer)), partial(apply_nnx, layer)


if __name__ == "__main__":
    folder, stored = Path(sys.argv[1]), objects()
    layers = {name: (values, apply(values)) for name, values, apply in flax_layers()}
    (folder / "objects.pickle").write_bytes(pickle.dumps(stored))
    (folder / "results.pickle").write_bytes(pickle.dumps(jax.device_get(results(stored))))
    (folder / "flax.pickle").write_bytes(pickle.dumps(jax.device_get(layers)))
