"""Errors that name the node or file that caused them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

from onnx import NodeProto

P = ParamSpec("P")
T = TypeVar("T")
INPUT_ERRORS = (TypeError, ValueError, MemoryError)


class UnsupportedError(NotImplementedError, ValueError):
    """An unsupported op, version or form: a ValueError for users, a NotImplementedError for the reference evaluator."""


def add_node_context(node: NodeProto, error: Exception) -> Exception:
    """Return `error`, or another error of its category, with a message that names `node`."""
    label = repr(node.name) if node.name or not node.output else f"with output {node.output[0]!r}"
    prefix = f"{node.op_type} node {label}: "
    if not str(error).startswith(prefix):
        message = f"{prefix}{error}"
        error.args = (message,)
        if prefix not in str(error):  # NumPy's own error classes do not format their `args`
            return next((x for x in INPUT_ERRORS if isinstance(error, x)), RuntimeError)(message)
    return error


def wrap_node_errors(node: NodeProto, run: Callable[P, T]) -> Callable[P, T]:
    """Return `run`, with errors that name `node`."""

    def run_node(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return run(*args, **kwargs)
        except Exception as error:
            cause = error.__cause__
            if isinstance(cause, TypeError | ValueError) and str(error).startswith("Issues with types"):
                error = cause  # the reference's replacement omits the message
            raise add_node_context(node, error) from error.__cause__

    return run_node


_unsupported_errors: ContextVar[list[Exception]] = ContextVar("unsupported_errors")


@contextmanager
def collect_unsupported_nodes() -> Iterator[list[Exception]]:
    """Yield a list for errors, which nested contexts share. The outermost context raises them all as one."""
    errors = _unsupported_errors.get(None)
    if errors is not None:
        yield errors
        return
    errors = []
    token = _unsupported_errors.set(errors)
    try:
        yield errors
    finally:
        _unsupported_errors.reset(token)
    if errors:
        raise UnsupportedError(_format_unsupported_errors(errors))


def _format_unsupported_errors(errors: list[Exception]) -> str:
    """Give one line to all nodes that have the same op and the same reason."""
    groups: dict[tuple[str, str], list[Exception]] = {}
    for error in errors:
        message = str(error)
        groups.setdefault((message.partition(" ")[0], message.partition("': ")[2]), []).append(error)
    lines = [f"{first} ({len(others) + 1} such nodes)" if others else str(first) for first, *others in groups.values()]
    return "\n  ".join(["the model has unsupported nodes:", *lines])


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
