"""Hand the axes of an explicit mesh to the compiler."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import Array


def with_auto_axes(
    function: Callable[..., Any], mesh: Any, out_sharding: Any, *operands: Any
) -> Any:
    """Explicitly sharded axes refuse most reshapes and slices, so let the compiler place them."""
    with jax.sharding.use_abstract_mesh(mesh):
        run = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=out_sharding)
        # shard_map mistypes a residual from inside, so keep none. XLA merges what is repeated.
        return (jax.checkpoint(run, prevent_cse=False) if mesh.manual_axes else run)(*operands)


def like_result(function: Callable[..., Array], result: Any) -> Callable[..., Array]:
    """The function, with a result that is sharded as this type is on any explicit axes."""
    mesh = result.sharding.mesh
    return (
        partial(with_auto_axes, function, mesh, result.sharding) if mesh.explicit_axes else function
    )
