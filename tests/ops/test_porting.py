"""Run both sides of every row of docs/porting.md."""

import os
import re
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy
from cases import assert_close, normal
from flax import linen
from runtimes import run_onnx

import jconv

PAGE = (Path(__file__).parents[2] / "docs" / "porting.md").read_text()
SECTIONS = dict(re.findall(r"^## (\w+)\n(.*?)(?=^## |\Z)", PAGE, re.M | re.S))
RESIZERS = {"F": "PyTorch", "ort": "ONNX", "tf": "TensorFlow", "pil": "Pillow", "jax": "JAX"}
ROWS = [
    (RESIZERS[re.split(r"[.(]", cells[0])[0]] if framework == "Resizing" else framework, *cells)
    for framework, text in SECTIONS.items()
    if framework not in ("Borders", "Glow")
    for cells in re.findall(r"^\| `(.*?)` \| `(.*?)` \| `?(.*?)`? ?\|$", text, re.M)
]


def pytorch_names(arrays):
    torch = pytest.importorskip("torch")
    return {"F": torch.nn.functional, **{name: torch.tensor(a) for name, a in arrays.items()}}


def flax_names(arrays):
    def apply(layer, x, w, b):
        return layer.apply({"params": {"kernel": w, "bias": b}}, x)

    return {"flax": apply, "nn": linen, "lax": jax.lax, **arrays}


def equinox_names(arrays):
    equinox = pytest.importorskip("equinox")

    def apply(name, x, w, b, *args, **kwargs):
        layer = getattr(equinox.nn, name)(*args, **kwargs, key=jax.random.key(0))
        assert layer.weight.shape == w.shape
        layer = equinox.tree_at(
            lambda m: (m.weight, m.bias), layer, (w, b.reshape(layer.bias.shape))
        )
        return jax.vmap(layer)(x)

    return {"equinox": apply, **arrays}


def keras_names(arrays):
    os.environ["KERAS_BACKEND"] = "jax"
    keras = pytest.importorskip("keras")

    def apply(layer, x, *weights):
        layer.build(x.shape)
        layer.set_weights(weights)
        return layer(x)

    return {"keras": apply, "layers": keras.layers, **arrays}


def pillow_names(arrays):
    image = pytest.importorskip("PIL.Image")
    return {"pil": image.fromarray(arrays["m"]), "Image": image}


NAMES = {
    "TensorFlow": lambda arrays: {"tf": pytest.importorskip("tensorflow"), **arrays},
    "Pillow": pillow_names,
    "JAX": lambda arrays: {"jax": jax, **arrays},
    "PyTorch": pytorch_names,
    "ONNX": lambda arrays: {"ort": run_onnx, **arrays},
    "Flax": flax_names,
    "Equinox": equinox_names,
    "Keras": keras_names,
    "SciPy": lambda arrays: {"scipy": scipy, **arrays},
    "NumPy": lambda arrays: {"np": np, **arrays},
}


def test_no_row_is_missed():
    assert len(ROWS) == PAGE.count("\n| `") - SECTIONS["Glow"].count("\n| `") > 0


@pytest.mark.parametrize(
    ("framework", "theirs", "ours", "shape"), ROWS, ids=[f"{row[0]}: {row[1]}" for row in ROWS]
)
def test_row(rng, framework, theirs, ours, shape):
    shapes = {"x": (2, 4, 7, 8), "xl": (2, 7, 8, 4), "s": (2, 4, 8), "sl": (2, 8, 4), "b": (6,)}
    shapes |= {"v": (9,), "m": (7, 8)}
    arrays = {
        name: normal(rng, *size) for name, size in {**shapes, "w": eval(shape or "(1,)")}.items()
    }
    with jax.numpy_rank_promotion("allow"):
        expected = eval(theirs, NAMES[framework](arrays))
    assert_close(
        eval(ours, {"jconv": jconv, "last": {"channels_last": True}, **arrays}),
        np.asarray(expected),
    )


def slid(filter_with):
    """Kernels that shift by two cells, one each way, show both borders."""
    return [*filter_with(np.eye(5)[0])[:2], 1, 2, 3, 4, *filter_with(np.eye(5)[4])[2:]]


DIGITS = np.float32([1, 2, 3, 4])
PADDED_BY = {
    "jconv": lambda mode: jconv.pad(DIGITS[None], (2, 2), mode),
    "PyTorch": lambda mode: (names := pytorch_names({"x": DIGITS[None]}))["F"].pad(
        names["x"], (2, 2), mode
    ),
    "ONNX": lambda mode: run_onnx("Pad", DIGITS, [2, 2], mode=mode),
    "NumPy": lambda mode: np.pad(DIGITS, 2, mode),
    "ndimage": lambda mode: slid(lambda w: scipy.ndimage.correlate(DIGITS, w, mode=mode)),
    "convolve2d": lambda mode: slid(
        lambda w: scipy.signal.correlate2d([DIGITS], [w], "same", mode)[0]
    ),
}


@pytest.mark.parametrize("library", PADDED_BY)
def test_the_table_of_borders(library):
    rows = [
        line.strip("| ").split(" | ") for line in SECTIONS["Borders"].splitlines() if "**" in line
    ]
    assert len(rows) == 5
    for digits, *names in rows:
        if (mode := dict(zip(PADDED_BY, names, strict=True))[library]) != "-":
            expected = list(map(int, re.findall(r"\d", digits)))
            assert np.ravel(np.asarray(PADDED_BY[library](mode)).tolist()).tolist() == expected
