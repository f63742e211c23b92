"""Loads a model file, with errors that name the file."""

from __future__ import annotations

import mmap
import os
import pathlib
from math import prod

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, helper, numpy_helper
from onnx.external_data_helper import ExternalDataInfo, _get_all_tensors, set_external_data, uses_external_data

from jitgemm.onnx.errors import file_error_context

Path = str | os.PathLike[str]
_MIN_MAPPED_SIZE = 1 << 14  # elements
_MAX_MAPPED_FILE_COUNT = 64  # each mapping holds a file descriptor


def load_structure(path: Path) -> ModelProto:
    """Load the model without its external data."""
    with file_error_context(f"cannot read {os.fspath(path)} as an ONNX model"):
        model = onnx.load(path, load_external_data=False)
        if not model.HasField("graph") or not model.opset_import:  # an empty file parses, and some truncated ones do
            raise ValueError("it has no graph or no opset")
    return model


class MappedWeights:
    """The large initializers of a model, as views of its files. A weight that is only packed takes no other memory."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}  # by name
        self._files: dict[pathlib.Path, tuple[mmap.mmap, os.stat_result]] = {}

    def load_model(self, path: Path) -> ModelProto:
        """Return the model, in which the initializers that are in `arrays` refer to their files."""
        model = load_structure(path)
        model_path = pathlib.Path(path)
        with file_error_context(f"cannot read the external data of {os.fspath(path)}"):
            mapped = [x for x in model.graph.initializer if prod(x.dims) >= _MIN_MAPPED_SIZE]
            if model_path.is_file():
                self._externalize_raw_data([x for x in mapped if not uses_external_data(x)], model_path)
            if self._files:  # protobuf frees a cleared field only with its whole message
                model = ModelProto.FromString(model.SerializeToString())
                mapped = [x for x in model.graph.initializer if prod(x.dims) >= _MIN_MAPPED_SIZE]
            for tensor in filter(uses_external_data, mapped):
                self._map_tensor(tensor, model_path)
            mapped_ids = {id(x) for x in mapped if x.name in self.arrays}
            for tensor in filter(uses_external_data, _get_all_tensors(model)):
                if id(tensor) not in mapped_ids:
                    load_external_data(tensor, path)
        return model

    def release_pages(self) -> None:
        """Remove the pages that have been read from the resident set. They are read again on demand."""
        if hasattr(mmap, "MADV_DONTNEED"):
            for mapping, _ in self._files.values():
                mapping.madvise(mmap.MADV_DONTNEED)

    def check_files(self) -> None:
        """Reading a mapping past the end of a truncated file would end the process. A deleted file stays readable."""
        for path, (_, original) in self._files.items():
            try:
                current = path.stat()
            except OSError:
                continue
            has_changed = (current.st_size, current.st_mtime_ns) != (original.st_size, original.st_mtime_ns)
            if has_changed and os.path.samestat(current, original):
                raise ValueError(f"{path} was modified after the model was loaded: create a new Evaluator")

    def _map_file(self, path: pathlib.Path) -> mmap.mmap:
        if path not in self._files:
            with path.open("rb") as file:
                self._files[path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), os.fstat(file.fileno())
        return self._files[path][0]

    def _externalize_raw_data(self, tensors: list[TensorProto], model_path: pathlib.Path) -> None:
        """Replace each tensor's data with a reference to equal bytes of the model's file, which has them in order."""
        position = 0
        for tensor in tensors:
            if data := tensor.raw_data:
                offset = self._map_file(model_path.resolve()).find(data, position)
                if offset < 0:  # the file is in a text format
                    return
                set_external_data(tensor, model_path.name, offset, len(data))
                tensor.ClearField("raw_data")
                position = offset + len(data)
                self.release_pages()

    def _map_tensor(self, tensor: TensorProto, model_path: pathlib.Path) -> None:
        path, start, stop = _locate_external_data(tensor, model_path)
        if start == stop or (path not in self._files and len(self._files) >= _MAX_MAPPED_FILE_COUNT):
            return
        data = memoryview(self._map_file(path))[start:stop]
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        if len(data) == prod(tensor.dims) * dtype.itemsize:
            self.arrays[tensor.name] = np.frombuffer(data, dtype).reshape(tensor.dims)
        else:  # the elements are narrower than a byte, or `to_array` reports the size
            copy = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=bytes(data))
            self.arrays[tensor.name] = numpy_helper.to_array(copy)


def load_external_data(tensor: TensorProto, model_path: Path) -> None:
    """Move the tensor's data from its file into it. Unlike onnx's own function, this accepts links."""
    data_path, start, stop = _locate_external_data(tensor, pathlib.Path(model_path))
    with data_path.open("rb") as file:
        file.seek(start)
        tensor.raw_data = file.read(stop - start)
    tensor.data_location = TensorProto.DEFAULT
    del tensor.external_data[:]


def _locate_external_data(tensor: TensorProto, model_path: pathlib.Path) -> tuple[pathlib.Path, int, int]:
    """Return the file and the range of bytes."""
    info = ExternalDataInfo(tensor)
    data_path = _resolve_location(info.location, model_path)
    file_size = data_path.stat().st_size
    start = info.offset or 0
    stop = file_size if info.length is None else start + info.length
    if not start <= stop <= file_size:
        raise ValueError(f"{tensor.name!r} is at bytes {start} to {stop}, but {info.location} has {file_size}")
    return data_path, start, stop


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
