"""Small nodes and models."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

OTHER_OPSETS = '"local" : 1, "com.microsoft" : 1'
QLINEAR_INPUTS = ["a", "a_scale", "a_zero", "b", "b_scale", "b_zero", "y_scale", "y_zero"]


def make_node(op_type, inputs="ab", **attributes):
    return helper.make_node(op_type, list(inputs), ["y"], "layer", **attributes)


def parse_model(text, opset=18, **initializers):
    """A model from ONNX's text syntax, which may call functions in the domain `local`."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, {OTHER_OPSETS}]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in initializers.items())
    return model


def format_function(text, opset=18):
    return f'<domain: "local", opset_import: ["" : {opset}, {OTHER_OPSETS}]> {text}'


def save_with_external_data(model, directory):
    """Returns the paths of the model and of its data, which holds even the smallest initializer."""
    path, copy = directory / "model.onnx", onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(copy, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path, directory / "weights.bin"


def run_onnxruntime(model, feeds):
    """Return the graph's outputs, computed without graph optimizations."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.x64quantprecision", "1")  # its default saturates on AVX2
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
