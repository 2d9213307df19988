"""A call of each op family and adapter, as a function of x (N, 4, L) and w (4, 4, 3)."""

import jax
import jax.numpy as jnp
from jax import lax

import jconv
from jconv import quant


def quantized(op):
    def run(x, w):
        x, w = quant.quantize(x, 0.05, 3), quant.quantize(w, 0.05, 1)
        return op(x, w, stride=2, padding=1, out_scale=0.2).dequantize(float)

    return run


def patches(x, w):
    columns = jconv.unfold(x, (3,), padding=1, padding_mode="reflect") * w[0, 0, 0]
    image = jconv.fold(columns, x.shape[2:], (3,), padding=1, reduce="mean")
    return jconv.pad_grad(jconv.pad(image, (4, 5), "wrap"), (1, 2), "symmetric")


def gradients(x, w):
    dy = jconv.conv(x, w, stride=2)
    dw = jconv.conv_grad_weight(x, dy, 3, stride=2) + jconv.conv_grad_bias(dy)[:, None, None]
    return jconv.conv_grad_input(dy, dw / 50, x.shape[2:], stride=2)


def streaming(x, w):
    y, state = jconv.causal_conv1d_update(jconv.causal_conv1d(x, w, stride=2), None, w)
    y, _ = jconv.causal_conv1d_update(y, state, w)
    return jconv.causal_conv_transpose1d_update(y, None, w, stride=2)[0]


def plain_layer(x, w):
    return jnp.tanh(lax.conv_general_dilated(x, w, (1,), [(2, 1)]) + w[None, :, :1, 0])


FLOAT_OPS = {
    "conv": lambda x, w: jconv.conv1d(x, w, stride=2),
    "fused": lambda x, w: jconv.conv(x, w, w[:, 0, 0], 3, "same", activation="tanh"),
    "reflect": lambda x, w: jconv.conv(x, w[:, :1], padding=2, groups=4, padding_mode="reflect"),
    "transposed": lambda x, w: jconv.conv_transpose(
        x, w, w[:, 0, 0], 2, "same", padding_mode="edge"
    ),
    "gradients": gradients,
    "patches": patches,
    "streaming": streaming,
    "max pool": lambda x, w: jconv.max_pool(x * w[0, 0, 0], 3, 2, 1, ceil_mode=True),
    "mean pools": lambda x, w: jconv.adaptive_avg_pool(jconv.avg_pool(x * w[0, 0, 0], 2), 3),
    "interpolate": lambda x, w: jconv.interpolate(x * w[0, 0, 0], None, 1.5, "cubic"),
    "grid_sample": lambda x, w: jconv.grid_sample(x, x[:, 0, :, None] * w[0, 0, 0], "cubic"),
    "unpool": lambda x, w: jconv.max_unpool(*jconv.adaptive_max_pool(x * w[0, 0, 0], 3, True), 4),
    "lax": lambda x, w: jconv.lax.conv_general_dilated(x, w, (1,), [(1, 2)], (2,)),
    "onnx": lambda x, w: jconv.onnx.conv_transpose(
        jconv.onnx.conv(x, w, pads=[1, 1]), w, strides=[2]
    ),
    "accelerate": jconv.accelerate(plain_layer),
}
OPS = FLOAT_OPS | {
    "segments": lambda x, w: jconv.causal_conv1d(x, w, segment_ids=(x[:, 0] > 0).astype(int)),
    "int8": quantized(quant.conv),
    "int8 transposed": quantized(quant.conv_transpose),
}


def training(op):
    def step(x, w):
        y, pullback = jax.vjp(op, x, w)
        return y, *pullback(jnp.cos(y))

    return step
