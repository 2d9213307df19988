"""Try the kernels in a child process, where a crash harms nobody, and remember the verdict."""

import hashlib
import os
import platform
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from jconv._src.backends.native import system
from jconv._src.backends.native.runtime import library

CHECKS = "jconv._src.adapters.known_answers"
IN_THE_CHILD = "_JCONV_SELF_CHECK"
SECONDS = 120
_PASSED = "passed"


def why_it_failed() -> str | None:
    if not system.needs_a_self_check() or IN_THE_CHILD in os.environ:
        return None
    if getattr(sys, "frozen", False) or not sys.executable:
        return "there is no Python to run its self-check"
    path, verdict = _verdict_path(), ""
    with suppress(OSError):
        verdict = path.read_text("utf-8")
    if not verdict:
        verdict = _run()
        with suppress(OSError):  # Then the next process checks again.
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(verdict, "utf-8")
    return None if verdict == _PASSED else f"its self-check {verdict}. Delete {path} to try again"


def _verdict_path() -> Path:
    """Apple grants the right to run generated code to each executable by itself."""
    versions = map(version, ("jax", "jaxlib", "llvmlite"))
    facts = library.build_id(), *versions, sys.executable, *platform.uname()[2:5]
    return system.cache_folder() / f"check-{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}"


def _run() -> str:
    """With this process's packages, and none of its settings for JAX."""
    settings = {k: v for k, v in os.environ.items() if not k.startswith(("JAX_", "XLA_", "JCONV_"))}
    settings |= {IN_THE_CHILD: "1", "JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", CHECKS],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=settings,
            timeout=SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"took over {SECONDS} seconds"
    if child.returncode == 0 and _PASSED.encode() in child.stdout:
        return _PASSED
    if child.returncode < 0:
        return f"crashed with signal {-child.returncode}"
    return "failed: " + child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
