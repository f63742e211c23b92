"""Each subpackage imports only lower layers, in the order that pyproject.toml declares."""

from pathlib import Path

from importlinter.cli import lint_imports


def test_subpackages_import_only_lower_layers():
    assert lint_imports(str(Path(__file__).parents[1] / "pyproject.toml"), no_cache=True) == 0
