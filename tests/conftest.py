import os

# The tests compile thousands of tiny programs, and LLVM's optimizer would take most of their time.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import jax
import numpy as np
import pytest

from jconv._src.graph import compiler
from jconv._src.graph.graph import Graph

jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_numpy_rank_promotion", "raise")
if jax.default_backend() != "cpu":
    jax.config.update("jax_default_matmul_precision", "highest")  # Not TF32.
compiler.after_each_pass.append(Graph.verify)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
