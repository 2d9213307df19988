"""Each workload that ONNX has an operator for, in ONNX Runtime on the CPU."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

from benchmarks.workloads import OUT_ZERO, X_SCALE, X_ZERO, Workload

Run = Callable[[], list[np.ndarray]]


def _session(operator: str, x: np.ndarray, constants: list[Any], **attributes: Any) -> Run:
    """Weights are constants of the graph, so the runtime packs them ahead of time."""
    names = ["" if c is None else f"c{n}" for n, c in enumerate(constants)]
    pairs = zip(constants, names, strict=True)
    tensors = [numpy_helper.from_array(np.asarray(c), name) for c, name in pairs if name]
    node = helper.make_node(operator, ["x", *names], ["y"], **attributes)
    kind = helper.np_dtype_to_tensor_dtype(x.dtype)
    first, last = (
        helper.make_tensor_value_info(n, kind, s) for n, s in [("x", x.shape), ("y", None)]
    )
    graph = helper.make_graph([node], "benchmark", [first], [last], tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    return session(model.SerializeToString(), x)


def session(model: bytes, x: np.ndarray) -> Run:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = os.cpu_count()
    options.log_severity_level = 3
    # Threads that spin between calls would take the cores from the next contestant.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    runtime = onnxruntime.InferenceSession(model, options)
    return lambda: runtime.run(None, {"x": x})


def _as(dtype: str, *int8_values: Any) -> list[np.ndarray]:
    return [(np.asarray(v, int) + 128 * (dtype == "uint8")).astype(dtype) for v in int8_values]


def _resize_attributes(options: dict[str, Any]) -> dict[str, Any]:
    mode, antialias = (
        options["mode"].removeprefix("bi").removeprefix("tri"),
        options.get("antialias", 0),
    )
    places = "align_corners" if options.get("align_corners") else "half_pixel"
    return {
        "mode": mode,
        "coordinate_transformation_mode": "asymmetric" if mode == "nearest" else places,
        "nearest_mode": "floor",
        "antialias": int(antialias),
        "exclude_outside": int(antialias),
        "cubic_coeff_a": -0.5 if antialias else -0.75,
    }


def contestants(row: Workload, arrays: list[np.ndarray]) -> Iterator[tuple[str, Run]]:
    x, weights = arrays[0], arrays[1:]
    window = {
        "strides": row.per_axis("stride"),
        "pads": row.per_axis("padding") * 2,
        "dilations": row.per_axis("dilation"),
    }
    layer = {**window, "group": row.groups}
    if row.op == "conv":
        yield "first", _session("Conv", x, weights, **layer)
    elif row.op == "conv_transpose":
        extra = row.per_axis("output_padding")
        yield "first", _session("ConvTranspose", x, weights, output_padding=extra, **layer)
    elif row.op == "causal_conv1d":
        yield "first", _session("Conv", x, weights, **{**layer, "pads": [row.kernel[0] - 1, 0]})
    elif row.op in ("max_pool", "avg_pool"):
        operator, counts = (
            ("MaxPool", {}) if row.op == "max_pool" else ("AveragePool", {"count_include_pad": 1})
        )
        yield "first", _session(operator, x, [], kernel_shape=row.kernel, **window, **counts)
    elif row.op == "interpolate":
        sizes = [*row.x[:2], *row.options["size"]]
        yield "first", _session("Resize", x, [None, None, sizes], **_resize_attributes(row.options))
    elif row.op == "grid_sample":
        yield "first", _session("GridSample", x, weights)
    elif row.op == "fold":
        yield "first", _session("Col2Im", x, [row.x[2:], row.kernel], **window)
    elif row.op == "quant.conv":
        weight_scale, out_scale = row.scales()
        for of_data, of_weight in [("int8", "int8"), ("uint8", "uint8"), ("uint8", "int8")]:
            data, x_zero, out_zero = _as(of_data, x, X_ZERO, OUT_ZERO)
            w, w_zero = _as(of_weight, weights[0], np.zeros_like(weight_scale))
            constants = [X_SCALE, x_zero, w, weight_scale, w_zero, out_scale, out_zero]
            yield f"{of_data} by {of_weight}", _session("QLinearConv", data, constants, **layer)
