"""The names that jconv takes from JAX with no promise of stability. Any of them may be missing."""

from functools import cache
from importlib import import_module
from typing import Any

import jax

_CORE = "jax.extend.core jax.core jax._src.core"


class MissingNameError(RuntimeError):
    pass


class Names:
    """One part of jconv needs all of these. Each is taken from the first module that has it."""

    def __init__(self, wanted: dict[str, str]) -> None:
        self.places = {
            name: modules.split() for modules, names in wanted.items() for name in names.split()
        }
        self.missing = [name for name in self.places if not self._find(name)]

    def _find(self, name: str) -> bool:
        for module in self.places[name]:
            try:
                # Unlike `getattr`, this passes over a name that warns that it is deprecated.
                setattr(self, name, vars(import_module(module))[name])
            except (ImportError, AttributeError, KeyError):
                continue
            return True
        return False

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("missing", ()):
            raise MissingNameError(f"jconv: {self.lack}. Upgrade jconv.")
        raise AttributeError(name)

    def get(self, name: str, default: Any) -> Any:
        return default if name in self.missing else getattr(self, name)

    @property
    def lack(self) -> str | None:
        """Why the part cannot work."""
        return f"JAX {jax.__version__} has no {self.missing[0]}" if self.missing else None


# Each of these has a stand-in.
OPTIONAL = Names(
    {
        _CORE: "InconclusiveDimensionOperation Tracer max_dim min_dim trace_ctx valid_jaxtype",
        "jax._src.array": "ArrayImpl",
    }
)
LAYOUTS = Names({"jax.experimental.layout": "Layout with_layout_constraint"})
# Without these, the ops are plain lax code.
PRIMITIVES = Names(
    {
        _CORE: "Primitive",
        "jax._src.dispatch": "apply_primitive prim_requires_devices_during_lowering",
        "jax.interpreters.ad": "Zero defjvp instantiate_zeros is_undefined_primal primitive_jvps "
        "primitive_transposes",
        "jax.interpreters.batching": "primitive_batchers",
        "jax.interpreters.mlir": "lower_fun register_lowering",
    }
)
# Without these, the tool of that name does not see into the ops.
CHECKIFY = Names({"jax._src.checkify": "error_checks nan_error_check"})
JET = Names({"jax.experimental.jet": "_bilinear_taylor_rule jet jet_rules"})
# Without these, `enable` and `accelerate` leave programs as they are.
COMPILER = Names(
    {
        _CORE: "ClosedJaxpr Jaxpr Literal Var check_jaxpr eval_context eval_jaxpr "
        "extend_axis_env_nd jaxprs_in_params new_jaxpr_eqn no_effects typecompat",
        "jax._src.config": "_check_vma",
        "jax._src": "core",
        "jax._src.core": "jaxpr_const_args",
        "jax._src.interpreters": "mlir",
        "jax._src.linear_util": "DebugInfo",
        "jax.experimental.xla_metadata": "set_xla_metadata",
        "jax.interpreters.partial_eval": "dce_jaxpr",
    }
)


@cache
def partitioning() -> Names:
    """Without these, sharded arrays are left to XLA. Their module is slow to import."""
    names = "ArrayMapping CompoundFactor SdyShardingRule custom_partitioning"
    return Names({"jax.experimental.custom_partitioning": names})
