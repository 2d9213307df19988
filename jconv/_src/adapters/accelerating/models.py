"""Accelerate a model by giving it a subclass of its own class, so that it stays a model."""

import functools
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jconv._src.adapters.accelerating.calls import Compiled
from jconv._src.adapters.accelerating.frameworks import classes
from jconv._src.graph import compiler


class _Framework(NamedTuple):
    module: str
    base: str
    entry: str  # The method that is compiled. The others only mark what they do.
    also_marked: tuple[str, ...] = ()  # Of the methods that the framework itself defines.


_EQUINOX = _Framework("equinox", "Module", "__call__")
_NNX = _Framework("flax.nnx", "Module", "__call__")
_LINEN = _Framework("flax.linen", "Module", "apply", ("init_with_output",))
_KERAS = _Framework("keras", "Layer", "__call__", ("call",))
_subclasses: set[type] = set()


def as_model(model: Any, options: Mapping[str, Any]) -> Any:
    """None if it is not a model. Equinox's bound methods are modules, but count as functions."""
    known = (f for f in (_KERAS, _NNX, _LINEN, _EQUINOX) if isinstance(model, classes(*f[:2])))
    framework = next(known, None)
    if framework is None or (framework is _EQUINOX and hasattr(model, "__self__")):
        return None
    base = type(model).__base__ if type(model) in _subclasses else type(model)
    subclass = _subclass(framework, base, options) if options else _usual_subclass(framework, base)
    if framework is _EQUINOX:
        copy = object.__new__(subclass)
        vars(copy).update(vars(model))
        return copy
    if framework is _LINEN and model.parent is None:  # One with a parent has taken a name there.
        model = model.clone()
    object.__setattr__(model, "__class__", subclass)
    if framework is _KERAS and hasattr(model, "predict_function"):
        model.train_function = model.test_function = model.predict_function = None
    return model


@functools.cache  # Two models of one class must have the same pytree structure.
def _usual_subclass(framework: _Framework, base: Any) -> Any:
    return _subclass(framework, base, {})


def _subclass(framework: _Framework, base: Any, options: Mapping[str, Any]) -> Any:
    namespace = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    if framework is _KERAS:  # It saves a model under the name that its class is registered with.
        namespace["__class__"] = property(lambda _: base)
    keywords = {"pytree": getattr(base, "_pytree__is_pytree", True)} if framework is _NNX else {}
    subclass: Any = types.new_class(
        base.__name__, (base,), keywords, lambda ns: ns.update(namespace)
    )
    # Set afterwards, since the frameworks wrap the methods that they find in a new class.
    for name, method in _own_methods(framework, base).items():
        setattr(subclass, name, compiler.marked(method))
    if entry := _method(base, framework.entry):
        setattr(subclass, framework.entry, _compiled(entry, options))
    subclass.__reduce_ex__ = _pickled_as(base)
    _subclasses.add(subclass)
    return subclass


def _method(kind: type, name: str) -> Any:
    found: Any = next((vars(owner)[name] for owner in kind.__mro__ if name in vars(owner)), None)
    if inspect.isfunction(found):
        return found
    if name != "__call__" or not (callable(found) and hasattr(found, "__get__")):
        return None

    def jitted_call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return found.__get__(self, kind)(*args, **kwargs)

    return jitted_call


def _own_methods(framework: _Framework, base: type) -> dict[str, Any]:
    """The public ones that not every model of the framework has."""
    common = {
        name for kind in classes(framework.module, framework.base, "Model") for name in dir(kind)
    }
    names = {name for name in dir(base) if not name.startswith("_")} - common
    methods = {name: _method(base, name) for name in (*names, "__call__", *framework.also_marked)}
    return {name: method for name, method in methods.items() if method}


def _compiled(method: Callable[..., Any], options: Mapping[str, Any]) -> Callable[..., Any]:
    compiled = Compiled(method, types.MethodType(method, object()), options)

    @functools.wraps(method)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return compiled(self, args, kwargs)

    return call


def _pickled_as(base: Any) -> Callable[..., Any]:
    """A stored model is the plain one, and so loads without jconv."""

    def reduce(model: Any, protocol: int) -> Any:
        make, args, *state = base.__reduce_ex__(model, max(protocol, 2))
        if make.__name__ == "__newobj__":
            return object.__new__, (base,), *state
        is_class_method = getattr(make, "__self__", None) is type(model)
        return getattr(base, make.__name__) if is_class_method else make, args, *state

    return reduce
