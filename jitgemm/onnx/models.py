"""Loads a model file, with errors that name the file."""

from __future__ import annotations

import os

import onnx
from onnx import ModelProto

from jitgemm.onnx.errors import file_error_context

Path = str | os.PathLike[str]


def load_structure(path: Path) -> ModelProto:
    """Load the model without its external data."""
    with file_error_context(f"cannot read {os.fspath(path)} as an ONNX model"):
        model = onnx.load(path, load_external_data=False)
        if not model.HasField("graph") or not model.opset_import:  # an empty file parses, and some truncated ones do
            raise ValueError("it has no graph or no opset")
    return model


def load_model(path: Path) -> ModelProto:
    model = load_structure(path)
    with file_error_context(f"cannot read the external data of {os.fspath(path)}"):
        onnx.load_external_data_for_model(model, get_model_directory(path))
    return model


def get_model_directory(path: Path) -> str:
    return os.path.dirname(os.path.abspath(path))
