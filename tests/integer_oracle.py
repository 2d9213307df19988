"""The three requantizations in Python integers and NumPy scalars. Nothing here comes from jconv."""

import math

import numpy as np

f32 = np.float32


def rne(value):
    return round(float(value))


def half_away(value):
    return int(math.copysign(math.floor(abs(float(value)) + 0.5), value))


def glow_parameters(m):
    m = float(f32(m))
    fraction, e = math.frexp(m)
    e -= 1
    if fraction == 0.5:
        return (0, 0, 2**e) if e > 0 else (0, -e, 1)
    post, pre = max(0, -1 - e, min(15, 8 - e)), 0
    while m * 2 ** (post + pre) < 255 and pre < post // 2:
        pre += 1
    return pre, post, math.floor(m * 2 ** (post + pre) + 0.5)


def glow_scale(value, pre, post, multiplier):
    return ((value >> pre) * multiplier + (2**post >> 1)) >> post


def tflite_parameters(m):
    fraction, e = math.frexp(m)
    multiplier = half_away(fraction * 2**31)
    return (multiplier // 2, e + 1) if multiplier == 2**31 else (multiplier, e)


def scale_by(value, m, rounding):
    if rounding == "onnx":
        return rne(f32(value) * f32(m))
    if rounding == "glow":
        return glow_scale(value, *glow_parameters(m))
    multiplier, e = tflite_parameters(m)
    high, shift = (value * 2 ** max(e, 0) * multiplier + 2**30) >> 31, max(-e, 0)
    return (1 if high > 0 else -1) * ((abs(high) + 2**shift // 2) >> shift)


def requantize(acc, s_x, s_w, s_y, z_y, rounding, dtype, clip=None, alpha=None):
    s_x, s_w, s_y = f32(s_x), f32(s_w), f32(s_y)
    m = float(s_x) * float(s_w) / float(s_y) if rounding == "tflite" else s_x * s_w / s_y
    y = scale_by(int(acc), m, rounding) + z_y
    if alpha is not None and y < z_y:
        y = scale_by(y - z_y, alpha, rounding) + z_y
    if clip is not None:
        bound = {
            "onnx": lambda a: rne(a) + z_y,
            "glow": lambda a: rne(a + f32(z_y)),
            "tflite": lambda a: half_away(a) + z_y,
        }[rounding]
        y = min(max(y, bound(f32(clip[0]) / s_y)), bound(f32(clip[1]) / s_y))
    return min(max(y, np.iinfo(dtype).min), np.iinfo(dtype).max)
