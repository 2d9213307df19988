"""Train a small 2x upsampler on one photograph, and compare it with bicubic interpolation."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from PIL import Image, ImageDraw, ImageOps
from skimage import data
from tqdm import trange

import jconv

Params = dict[str, tuple[Array, Array]]

WIDTH = 32  # Channels of the hidden layers.
PATCH, BATCH = 32, 8  # Training crops, in low-resolution pixels.
HELD_OUT = 0.3  # The share of the picture, from the top, that training never sees.
PANEL = 144  # The side of the detail that is drawn, in pixels.


def initial_params(rng: np.random.Generator) -> Params:
    def layer(outputs: int, inputs: int) -> tuple[Array, Array]:
        weight = rng.normal(0, np.sqrt(2 / (9 * inputs)), (outputs, inputs, 3, 3))
        return jnp.asarray(weight), jnp.zeros(outputs)

    # A last layer of zeros starts the model at bicubic.
    upsample = (jnp.zeros((WIDTH, 3, 6, 6)), jnp.zeros(3))
    return {"features": layer(WIDTH, 3), "mix": layer(WIDTH, WIDTH), "upsample": upsample}


def model(params: Params, small: Array, bicubic: Array, algorithm: str | None = None) -> Array:
    """Predict what bicubic interpolation misses."""
    hidden = small - 0.5
    for name in ("features", "mix"):
        hidden = jconv.conv2d(
            hidden,
            *params[name],
            padding="same",
            activation="relu",
            channels_last=True,
            algorithm=algorithm,
        )
    detail = jconv.conv_transpose2d(
        hidden,
        *params["upsample"],
        stride=2,
        padding="same",
        channels_last=True,
        algorithm=algorithm,
    )
    return bicubic + 0.1 * detail


def make_step(optimizer: optax.GradientTransformation, algorithm: str | None) -> Callable:
    def loss(params: Params, small: Array, bicubic: Array, original: Array) -> Array:
        return jnp.mean(jnp.square(model(params, small, bicubic, algorithm) - original))

    @jax.jit
    def step(params: Params, state: optax.OptState, batch: list[Array]) -> tuple:
        updates, state = optimizer.update(jax.grad(loss)(params, *batch), state)
        return optax.apply_updates(params, updates), state

    return step


def versions(picture: Image.Image) -> list[np.ndarray]:
    """The picture at half size, that enlarged again by bicubic, and the original."""
    small = picture.resize((picture.width // 2, picture.height // 2), Image.Resampling.BICUBIC)
    bicubic = small.resize(picture.size, Image.Resampling.BICUBIC)
    return [np.asarray(image, np.float32) / 255 for image in (small, bicubic, picture)]


def random_batch(rng: np.random.Generator, images: list[np.ndarray]) -> list[np.ndarray]:
    corners = rng.integers(0, np.subtract(images[0].shape[:2], PATCH - 1), (BATCH, 2))
    flip = rng.choice([-1, 1], 2)
    return [
        np.stack([image[s * y : s * (y + PATCH), s * x : s * (x + PATCH)] for y, x in corners])[
            :, :: flip[0], :: flip[1]
        ]
        for s, image in zip((1, 2, 2), images, strict=True)
    ]


def milliseconds(run: Callable[[], object]) -> float:
    times = []
    for _ in range(6):
        start = time.perf_counter()
        jax.block_until_ready(run())
        times.append(time.perf_counter() - start)
    return 1e3 * float(np.median(times[1:]))


def psnr(image: np.ndarray, original: np.ndarray) -> float:
    return -10 * float(np.log10(np.mean(np.square(image - original)) + 1e-12))


def draw(panels: dict[str, np.ndarray], path: Path) -> None:
    """Show the middle of each picture side by side, enlarged without smoothing."""
    zoom, margin = 2, 24
    height, width = (min(PANEL, size) for size in next(iter(panels.values())).shape[:2])
    sheet = Image.new("RGB", (len(panels) * zoom * width, zoom * height + margin), "white")
    for index, (title, pixels) in enumerate(panels.items()):
        top, left = (pixels.shape[0] - height) // 2, (pixels.shape[1] - width) // 2
        detail = np.rint(255 * pixels[top : top + height, left : left + width]).astype(np.uint8)
        sheet.paste(
            Image.fromarray(detail.repeat(zoom, 0).repeat(zoom, 1)), (index * zoom * width, margin)
        )
        ImageDraw.Draw(sheet).text((index * zoom * width + 4, 3), title, "black", font_size=15)
    sheet.save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", help="default: NASA's portrait of Eileen Collins")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--output", type=Path, default=Path("demo.png"))
    args = parser.parse_args()
    try:
        photo = Image.open(args.photo) if args.photo else Image.fromarray(data.astronaut())
    except OSError as error:
        parser.error(str(error))
    photo = ImageOps.exif_transpose(photo).convert("RGB")
    if min(photo.size) < 4 * PATCH:
        parser.error(f"the photograph is {photo.size}; each side needs {4 * PATCH} pixels")
    photo.thumbnail((2048, 2048))
    width, height, cut = (int(n) // 2 * 2 for n in (*photo.size, HELD_OUT * photo.height))
    small, bicubic, original = versions(photo.crop((0, 0, width, cut)))
    training = versions(photo.crop((0, cut, width, height)))

    rng = np.random.default_rng(0)
    optimizer = optax.adam(optax.cosine_decay_schedule(5e-3, args.steps))
    params = initial_params(rng)
    state, step = optimizer.init(params), make_step(optimizer, None)
    for _ in trange(args.steps, desc="training"):
        params, state = jax.block_until_ready(step(params, state, random_batch(rng, training)))

    result = np.clip(model(params, jnp.asarray(small), jnp.asarray(bicubic)), 0, 1)
    scores = f"bicubic {psnr(bicubic, original):.2f} dB", f"jconv {psnr(result, original):.2f} dB"
    blocky = small.repeat(2, 0).repeat(2, 1)
    draw(
        {"input": blocky, scores[0]: bicubic, scores[1]: result, "original": original}, args.output
    )
    batch = random_batch(rng, training)
    ours, plain = (
        milliseconds(partial(run, params, state, batch))
        for run in (step, make_step(optimizer, "lax"))
    )
    print(f"PSNR on the top {HELD_OUT:.0%}, which training did not see: {', '.join(scores)}")
    print(
        f'Training step: {ours:.1f} ms; with algorithm="lax": {plain:.1f} ms ({plain / ours:.1f}x)'
    )
    print(f"Wrote {args.output}")


if __name__ == "__main__":
    main()
