"""What a function compiles to."""

import re

import jax


def compiled_text(function, *args):
    return jax.jit(lambda *args: function(*args)).lower(*args).compile().as_text()


def lax_ops(function, *args):
    """The convolutions and window reductions in the program that XLA is given."""
    text = jax.jit(lambda *args: function(*args)).lower(*args).as_text()
    return re.findall(r"stablehlo\.(convolution|reduce_window|select_and_scatter)\b", text)


def has_convolution(function, *args):
    return re.search(r"\bconvolution\(", compiled_text(function, *args)) is not None
