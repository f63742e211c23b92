"""Loads a model file, with errors that name the file."""

from __future__ import annotations

import os
import pathlib

import onnx
from onnx import ModelProto, TensorProto
from onnx.external_data_helper import ExternalDataInfo, _get_all_tensors, uses_external_data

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
        for tensor in filter(uses_external_data, _get_all_tensors(model)):
            load_external_data(tensor, path)
    return model


def load_external_data(tensor: TensorProto, model_path: Path) -> None:
    """Move the tensor's data from its file into it. Unlike onnx's own function, this accepts links."""
    info = ExternalDataInfo(tensor)
    data_path = _resolve_location(info.location, pathlib.Path(model_path))
    file_size = data_path.stat().st_size
    start = info.offset or 0
    stop = file_size if info.length is None else start + info.length
    if not start <= stop <= file_size:
        raise ValueError(f"{tensor.name!r} is at bytes {start} to {stop}, but {info.location} has {file_size}")
    with data_path.open("rb") as file:
        file.seek(start)
        tensor.raw_data = file.read(stop - start)
    tensor.data_location = TensorProto.DEFAULT
    del tensor.external_data[:]


def _resolve_location(location: str, model_path: pathlib.Path) -> pathlib.Path:
    """A link may lead into the model's directory, or into that of the model's own target, as in ONNX Runtime."""
    relative_path = pathlib.Path(os.path.normpath(location))
    data_path = (model_path.parent / location).resolve()
    directories = model_path.parent.resolve(), model_path.resolve().parent
    if relative_path.anchor or os.pardir in relative_path.parts or not any(map(data_path.is_relative_to, directories)):
        raise ValueError(f"the location {location!r} leads out of the model's directory")
    if not data_path.is_file():
        raise ValueError(f"the location {location!r} is not a file")
    return data_path
