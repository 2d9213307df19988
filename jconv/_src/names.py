"""The module names under which public objects are pickled, and named in errors."""

import inspect
import sys
from types import ModuleType

# The private modules of 0.1.0 that defined a public name. Pickles of that release refer to them.
_FORMER_MODULES = {
    "jconv._activations": "jconv",
    "jconv._conv": "jconv",
    "jconv._explain": "jconv._src.graph.explain",
    "jconv._gradients": "jconv",
    "jconv._padding": "jconv",
    "jconv._patches": "jconv",
    "jconv._qarray": "jconv.quant",
    "jconv._streaming": "jconv",
    "jconv._streaming_transposed": "jconv",
    "jconv.quant._conv": "jconv.quant",
    "jconv.quant._fixed_point": "jconv.quant",
    "jconv.quant._quantize": "jconv.quant",
}


def publish(module: str) -> None:
    """Make `module` the home of all that it exports, so that private code is free to move."""
    namespace = vars(sys.modules[module])
    for public in (namespace[name] for name in namespace["__all__"]):
        if inspect.isclass(public):
            for member in vars(public).values():
                function = getattr(member, "__func__", member)
                if getattr(function, "__module__", None) == public.__module__:
                    function.__module__ = module
        if callable(public):
            public.__module__ = module


def alias_former_modules() -> None:
    for former, current in _FORMER_MODULES.items():
        alias = sys.modules[former] = ModuleType(former)
        vars(alias).update(
            (name, value) for name, value in vars(sys.modules[current]).items() if name[0] != "_"
        )
