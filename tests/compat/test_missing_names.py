"""The next JAX or llvmlite may lack any name that has no promise of stability."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest
from harness import needs_native, run_python

import jconv
from jconv._src.backends.native.codegen import machine
from jconv._src.backends.native.runtime import jit
from jconv._src.compat import private

pytestmark = needs_native
PARTS = {name: part for name, part in vars(private).items() if isinstance(part, private.Names)}


def found_without(arguments):
    script = Path(__file__).with_name("without_a_name.py")
    return run_python(script.read_text(), *arguments).splitlines()


def test_this_jax_has_every_name():
    assert not any(part.missing for part in [*PARTS.values(), private.partitioning()])


@pytest.mark.parametrize("part", PARTS)
def test_without_each_name_of_jax(part):
    """Where a part needs all its names, one of them shows what works without it."""
    places = PARTS[part].places
    depths = ["values" if n == 0 or part == "OPTIONAL" else "import" for n in range(len(places))]
    arguments = [f"{n}:{','.join(places[n])}:{d}" for n, d in zip(places, depths, strict=True)]
    verdict = "False 1 True" if part == "PRIMITIVES" else "True 0 True"
    assert found_without(arguments) == [f"{name} {verdict}" for name in places]


def test_without_each_name_of_llvmlite():
    source = "".join(Path(module.__file__).read_text() for module in (jit, machine))
    first, *names = sorted(set(re.findall(r"\bllvm\.(\w+)", source)))
    arguments = [f"{first}:llvmlite.binding:values", *(f"{n}:llvmlite.binding:" for n in names)]
    assert len(names) > 7
    assert found_without(arguments) == [f"{name} False 1 True" for name in (first, *names)]


def test_without_partitioning_sharded_arrays_are_left_to_xla(monkeypatch):
    monkeypatch.setattr(private.partitioning(), "missing", ["custom_partitioning"])
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), ("batch",)), jax.P("batch"))
    x, w = jax.device_put(np.ones((2, 3, 8), "f"), sharding), np.ones((1, 3, 3), "f")
    compiled = jax.jit(lambda x, w: jconv.conv(x, w)).lower(x, w).compile()
    assert "jconv_native" not in compiled.as_text()
    np.testing.assert_array_equal(compiled(x, w), np.full((2, 1, 6), 9))


def test_switched_off_it_touches_no_llvm_until_it_is_switched_on():
    code = """
        import sys, warnings, jax, numpy as np
        warnings.simplefilter("error")
        import jconv
        x = np.ones((1, 2, 5), "f")
        jconv.enable()
        jconv.max_pool(jconv.conv(x, x, algorithm="lax") + jax.lax.conv(x, x, (1,), "VALID"), 1)
        print(jconv.explain(jconv.conv, x, x)[0].backend, "llvmlite" in sys.modules)
        with jconv.options(native=True):
            print(jconv.conv(x, x, algorithm="planar"))
    """
    assert run_python(code, JCONV_NATIVE="0").splitlines() == ["xla False", "[[[10.]]]"]
