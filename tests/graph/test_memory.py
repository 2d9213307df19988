"""A large program's temporary memory lies on huge pages."""

from functools import reduce

import jax
import numpy as np
import pytest
from harness import needs_native, run_python

import jconv
from jconv._src.backends.native import huge_pages, system

pytestmark = needs_native
STEP = """
    import resource, jax, jax.numpy as jnp, jconv, numpy as np
    from jconv._src.backends.native import system

    def loss(weights, x):
        for w in weights:
            x = jnp.sin(jax.lax.conv(x, w, (1,), "SAME"))
        return x.sum()

    arrays = [jnp.eye(8)[..., None] + n / 99 for n in range(8)], jnp.ones((4, 8, 50_000))
    usage = lambda: resource.getrusage(resource.RUSAGE_SELF)
"""


def test_it_spares_the_faults_and_changes_nothing_else():
    if not system.huge_pages_need_advice():
        pytest.skip("huge pages are always on, or off")
    code = """
    found = []
    for advises in (False, True):
        system.huge_pages_need_advice = lambda: advises
        jax.clear_caches()
        step = jax.jit(jconv.accelerate(jax.grad(loss))).lower(*arrays).compile()
        gradient, before = np.stack(step(*arrays)), usage().ru_minflt
        jax.block_until_ready(step(*arrays))
        size = step.memory_analysis().temp_size_in_bytes
        found.append((gradient, usage().ru_minflt - before, size))
    (plain, many, size), (advised, few, new_size) = found
    granted = "thp_fault_fallback 0\\n" in open("/proc/vmstat").read()
    print((plain == advised).all(), few < many / 4 or not granted, new_size < 1.01 * size)
    """
    assert run_python(STEP + code) == "True True True"


@pytest.mark.parametrize(
    ("setting", "length", "calls"),
    [
        ("[madvise]", 500_000, 3),
        ("[madvise]", 500, 2),
        ("[never]", 500_000, 2),
        ("[always]", 500_000, 2),
    ],
)
def test_only_a_large_program_asks_and_only_where_that_helps(
    monkeypatch, tmp_path, setting, length, calls
):
    monkeypatch.setattr(system, "HUGE_PAGES", tmp_path / "enabled")
    system.HUGE_PAGES.write_text(setting)
    x, w = np.ones((1, 8, length), np.float32), np.ones((8, 8, 1), np.float32)
    model = jax.jit(jconv.accelerate(lambda x, w: jconv.conv(jconv.conv(x, w), w)))
    assert model.lower(x, w).as_text().count("custom_call @jconv_native") == calls
    assert (model(x, w) == 64).all()


def test_a_chain_that_reuses_little_memory_does_not_ask(monkeypatch):
    """The call's scratch would be as large as the result, and glibc would trim both each time."""
    monkeypatch.setattr(system, "huge_pages_need_advice", lambda: True)
    x, w = np.ones((1, 8, 1 << 15), np.float32), np.eye(8, dtype=np.float32)[..., None]
    monkeypatch.setattr(huge_pages, "after_advice", lambda *_: pytest.fail("it asks"))
    model = jax.jit(jconv.accelerate(lambda x, w: reduce(jconv.conv, [w] * 40, x)))
    assert "jconv_native" in model.lower(x, w).as_text()
