"""A policy for `jax.checkpoint`."""

from typing import Any

import jax

from jconv._src.primitives.convolutions import ConvCall


def dots_saveable(primitive: Any, *types: Any, **params: Any) -> bool:
    """`jax.checkpoint_policies.dots_saveable`, which also saves jconv's convolutions.

    >>> import jax, jconv
    >>> layer = jax.checkpoint(jconv.conv, policy=jconv.dots_saveable)

    Args:
        primitive: What JAX asks about.
        *types: Those of its operands.
        **params: Its parameters.

    Returns:
        Whether its result may be kept for the backward pass.
    """
    is_convolution = isinstance(params.get("call"), ConvCall)
    return is_convolution or jax.checkpoint_policies.dots_saveable(primitive, *types, **params)
