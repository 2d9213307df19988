"""What users stored with commit 01c9bad still loads, and gives the same results."""

import pickle
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import stored_values
from cases import assert_close

import jconv

FOLDER = Path(__file__).with_name("format_1")


def load(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def test_objects_and_states_give_the_same_results():
    assert_close(stored_values.results(load("objects")), load("results"), 1e-6)


def test_objects_load_whole():
    old, new = load("objects"), stored_values.objects()
    assert set(old["functions"]) <= set(new["functions"])
    for name in ("qarray", "fixed_point", "clip", "leaky_relu", "conv_state", "transposed_state"):
        jax.tree.map(np.testing.assert_array_equal, old[name], new[name])


def test_an_explanation_gains_the_new_attributes():
    explanation = load("objects")["explanation"]
    assert explanation == (("conv", ((1, 2, 5, 4), (2, 2, 3, 2), (1, 2, 3, 3)), 432, "lax"),)
    assert explanation[0].backend == "xla" and "conv" in repr(explanation)


def test_a_pickle_imports_jconv_by_itself():
    code = "import pickle, sys; pickle.load(open(sys.argv[1], 'rb'))"
    subprocess.run([sys.executable, "-c", code, FOLDER / "objects.pickle"], check=True)


def test_flax_parameters():
    stored = load("flax")
    for name, fresh, apply in stored_values.flax_layers():
        parameters, expected = stored.pop(name)
        assert jax.tree.map(np.shape, parameters) == jax.tree.map(np.shape, fresh)
        assert_close(apply(parameters), expected, 1e-6)
    assert not stored


@pytest.mark.parametrize("protocol", [0, pickle.HIGHEST_PROTOCOL])
def test_new_pickles_name_no_module_that_may_move(protocol):
    objects = stored_values.objects()
    data = pickle.dumps(objects, protocol)
    assert b"jconv._src" not in data
    (before,), (after,) = objects["explanation"], pickle.loads(data)["explanation"]
    assert (after, after.backend, after.reason) == (before, before.backend, before.reason)


def test_errors_name_the_public_module():
    with pytest.raises(ValueError, match=r"^jconv\.conv: "):
        jconv.conv(stored_values.IMAGE, stored_values.KERNEL, stride=0)
    with pytest.raises(TypeError, match=r"^jconv\.quant\.conv: "):
        jconv.quant.conv(stored_values.IMAGE, stored_values.KERNEL)
    with pytest.raises(ValueError, match=r"^jconv\.quant\.from_scale: "):
        jconv.quant.FixedPoint.from_scale(0.0)
