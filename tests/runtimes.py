"""Run one operator in ONNX Runtime, or in LiteRT's reference kernels."""

import numpy as np
import pytest


def run_onnx(operator, *inputs, out_dtype=None, **attributes):
    onnxruntime = pytest.importorskip("onnxruntime")
    from onnx import helper

    names = ["" if value is None else f"input{i}" for i, value in enumerate(inputs)]
    feed = {name: np.asarray(value) for name, value in zip(names, inputs, strict=True) if name}

    def typed(name, dtype):
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), None
        )

    graph = helper.make_graph(
        [helper.make_node(operator, names, ["y"], **attributes)],
        operator,
        [typed(name, array.dtype) for name, array in feed.items()],
        [typed("y", out_dtype or inputs[0].dtype)],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)[0]


def run_litert_conv(
    x, weight, bias, out_shape, out_scale, out_zero_point, stride, activation, kernels="BUILTIN_REF"
):
    """CONV_2D with SAME padding, on channels-last QArrays and an "OKI" weight."""
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    def make(kind, **fields):
        table = getattr(schema, f"{kind}T")()
        vars(table).update(fields)
        return table

    def tensor(kind, shape, buffer, scale, zero_point):
        scale = np.atleast_1d(scale)
        zeros = np.broadcast_to(zero_point, scale.shape).tolist()
        parameters = make("QuantizationParameters", scale=scale.tolist(), zeroPoint=zeros)
        return make(
            "Tensor",
            type=getattr(schema.TensorType, kind),
            shape=list(shape),
            buffer=buffer,
            quantization=parameters,
        )

    fused = getattr(schema.ActivationFunctionType, (activation or "none").upper())
    operator = make(
        "Operator",
        inputs=[0, 1, 2],
        outputs=[3],
        builtinOptionsType=schema.BuiltinOptions.Conv2DOptions,
        builtinOptions=make(
            "Conv2DOptions", strideW=stride, strideH=stride, fusedActivationFunction=fused
        ),
    )
    tensors = [
        tensor("INT8", x.shape, 0, x.scale, x.zero_point),
        tensor("INT8", weight.shape, 1, weight.scale, 0),
        tensor("INT32", bias.shape, 2, x.scale * weight.scale, 0),
        tensor("INT8", out_shape, 0, out_scale, out_zero_point),
    ]
    code = schema.BuiltinOperator.CONV_2D
    constants = [np.asarray(array).ravel().view(np.uint8) for array in (weight.values, bias)]
    model = make(
        "Model",
        version=3,
        operatorCodes=[
            make("OperatorCode", builtinCode=code, deprecatedBuiltinCode=code, version=3)
        ],
        subgraphs=[
            make("SubGraph", tensors=tensors, inputs=[0], outputs=[3], operators=[operator])
        ],
        buffers=[make("Buffer", data=data) for data in (None, *constants)],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    interpreter = litert.Interpreter(
        model_content=bytes(builder.Output()),
        experimental_op_resolver_type=getattr(litert.OpResolverType, kernels),
    )
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, np.asarray(x.values))
    interpreter.invoke()
    return interpreter.get_tensor(3)
