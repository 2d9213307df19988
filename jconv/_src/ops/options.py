"""Set defaults for all that is traced in a block."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from jconv._src.arguments.windows import read_flag, read_name
from jconv._src.compat import hook
from jconv._src.compat.marks import Marks, marked
from jconv._src.errors import BadValueError, names_errors
from jconv._src.options import current
from jconv._src.planning.algorithms import by_name


@names_errors
def options(*, algorithm: Any = ..., native: Any = ...) -> AbstractContextManager[None]:
    """Set defaults for every jconv op that is traced inside a `with` block, adapters included.

    >>> import jconv, numpy as np
    >>> x, weight = np.ones((1, 4, 8), "float32"), np.ones((4, 4, 3), "float32")
    >>> with jconv.options(algorithm="matmul"):
    ...     jconv.explain(jconv.conv, x, weight)[0].algorithm
    'matmul'

    The options belong to the thread, and are part of `jax.jit`'s cache key. Blocks nest, and an
    argument that is left out stays as it was. A gradient follows the options under which its op
    was traced.

    Args:
        algorithm: The name of an algorithm to use wherever it does not decline, or None for the
            automatic choice. A call's own `algorithm` wins. "fft" is refused.
        native: False keeps to XLA's own operations. The environment variable `JCONV_NATIVE`, 0 or
            1, sets the default.
    """
    changes: dict[str, Any] = {}
    if algorithm is not ...:
        changes["algorithm"] = (
            None if algorithm is None else read_name("algorithm", algorithm, list(by_name()))
        )
    if changes.get("algorithm") == "fft":
        raise BadValueError(
            "algorithm='fft' spreads rounding errors and NaNs, so name it in each call."
        )
    if native is not ...:
        changes["native"] = read_flag("native", native)
    return _changed(changes)


@contextlib.contextmanager
def _changed(changes: dict[str, Any]) -> Iterator[None]:
    changed = current.value._replace(**changes)
    # jconv's own ops read the options as they are traced, and the compiler reads the marks.
    with (
        current(changed),
        marked(Marks(changed)) if hook.is_installed() else contextlib.nullcontext(),
    ):
        yield
