"""Errors that name the node or file that caused them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from onnx import NodeProto

INPUT_ERRORS = (TypeError, ValueError, MemoryError)


class NodeTypeError(TypeError):
    """Has its own class so that it can be recovered where the reference evaluator wraps every TypeError."""


class UnsupportedError(NotImplementedError, ValueError):
    """An unsupported op, version or form: a ValueError for users, a NotImplementedError for the reference evaluator."""


_CONTEXT_ERROR_TYPES = {NotImplementedError: UnsupportedError, TypeError: NodeTypeError, MemoryError: MemoryError}


def add_node_context(node: NodeProto, error: Exception) -> Exception:
    """Return an error of the same category whose message names `node`."""
    label = repr(node.name) if node.name or not node.output else f"with output {node.output[0]!r}"
    error_type = next((new for old, new in _CONTEXT_ERROR_TYPES.items() if isinstance(error, old)), ValueError)
    return error_type(f"{node.op_type} node {label}: {error}")


@contextmanager
def node_error_context(node: NodeProto) -> Iterator[None]:
    try:
        yield
    except INPUT_ERRORS as error:
        raise add_node_context(node, error) from None


@contextmanager
def file_error_context(prefix: str) -> Iterator[None]:
    """Convert errors to a ValueError that starts with `prefix`: onnx raises many error types for a corrupt model."""
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception as error:
        error_type = UnsupportedError if isinstance(error, NotImplementedError) else ValueError
        cause = error.__cause__ or error
        raise error_type(f"{prefix}: {cause!r}" if isinstance(cause, KeyError) else f"{prefix}: {cause}") from None
