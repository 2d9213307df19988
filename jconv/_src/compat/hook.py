"""Rewrite each whole program as JAX begins to lower it, after all transformations."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jconv._src.compat import jaxprs, marks
from jconv._src.compat.jaxprs import Jaxpr
from jconv._src.compat.primitives import Lowering, lowering_in
from jconv._src.compat.private import COMPILER, PRIMITIVES

NAME = "lower_jaxpr_to_module"
_PARAMETERS = {"jaxpr", "platforms", "axis_context", "lowering_parameters"}

# Gets a Lowering for each platform, and returns the jaxpr itself if it changes nothing.
Compiler = Callable[[Jaxpr, Sequence[Lowering]], Jaxpr]
_hoisted: weakref.WeakKeyDictionary[Jaxpr, Any] = weakref.WeakKeyDictionary()


def is_installed() -> bool:
    return hasattr(getattr(COMPILER.get("mlir", None), NAME, None), "jconv_compiler")


def install(compiler: Compiler) -> bool:
    """False if this JAX lacks a name, or if the function takes other arguments."""
    if is_installed():
        return True
    if COMPILER.missing or PRIMITIVES.missing:
        return False
    original: Any = getattr(COMPILER.mlir, NAME, None)
    if not callable(original) or not set(inspect.signature(original).parameters) >= _PARAMETERS:
        return False
    signature = inspect.signature(original)

    @functools.wraps(original)
    def lower(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        given = bound.arguments
        jaxpr, exporting = given["jaxpr"], given["lowering_parameters"].for_export
        with marks.unmarked():
            with COMPILER.eval_context():
                axes = _with_mesh(given)
                lowerings = [lowering_in(name, axes, exporting) for name in given["platforms"]]
                if (compiled := compiler(jaxpr, lowerings)) is not jaxpr:
                    given["axis_context"] = axes
                given["jaxpr"] = marks.without_marks(compiled)
                if compiled is not jaxpr and given.get("num_const_args"):
                    hoisted = COMPILER.jaxpr_const_args(jaxprs.opened(jaxpr))
                    _hoisted[jaxprs.opened(given["jaxpr"])] = hoisted
            return original(*bound.args, **bound.kwargs)

    vars(lower)["jconv_compiler"] = compiler
    setattr(COMPILER.mlir, NAME, lower)
    COMPILER.core.jaxpr_const_args = _constant_arguments
    return True


def _constant_arguments(jaxpr: Jaxpr) -> Any:
    """JAX has made arguments of a program's constants, and will match them by their order.

    So a rewritten program keeps that list. JAX embeds any constant that is not in it.
    """
    return _hoisted.get(jaxpr) or COMPILER.jaxpr_const_args(jaxpr)


def _with_mesh(given: dict[str, Any]) -> Any:
    """The axis context with the mesh that `on_shards` needs, which JAX omits for lax's own ops."""
    axes = given["axis_context"]
    if getattr(axes, "num_devices", 1) == 1 or axes.abstract_mesh is not None:
        return axes
    meshes = {mesh for mesh in _meshes(given) if not mesh.empty}
    if len({(mesh.axis_names, mesh.axis_sizes) for mesh in meshes}) != 1 or not given.get(
        "backend"
    ):
        return axes
    mesh = min(meshes, key=str).abstract_mesh
    # Only their number counts, since a sharding names its devices by their places in this list.
    devices = axes.device_assignment or tuple(given["backend"].devices()[: axes.num_devices])
    return (
        type(axes)(mesh.size, devices, mesh)
        if mesh.size == len(devices) == axes.num_devices
        else axes
    )


def _meshes(given: dict[str, Any]) -> Iterator[Any]:
    values = [*(given.get("arg_shardings") or ()), *(given.get("result_shardings") or ())]
    values += jaxprs.parameter_values(given["jaxpr"])
    return (value.mesh for value in values if isinstance(value, jax.sharding.NamedSharding))
