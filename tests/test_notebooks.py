"""To refresh the outputs, on an otherwise idle machine: `jupyter execute --inplace notebooks/*.ipynb`."""

import json
import re
from pathlib import Path

import pytest

NOTEBOOK_DIRECTORY = Path(__file__).parents[1] / "notebooks"
NOTEBOOK_NAMES = sorted(path.stem for path in NOTEBOOK_DIRECTORY.glob("*.ipynb"))
NETWORK_NOTEBOOKS = {"real_work"}


def assert_clean_outputs(notebook):
    cells = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert [x for x in outputs if x["output_type"] == "error" or x.get("name") == "stderr"] == []
    text = "".join("".join(x.get("text") or x["data"]["text/plain"]) for x in outputs)
    assert not re.findall(r"(?<![\w/])/\w+/\S*", text), "an output contains an absolute path"


@pytest.mark.parametrize("name", NOTEBOOK_NAMES)
def test_notebook_is_stored_with_outputs(name):
    assert_clean_outputs(json.loads((NOTEBOOK_DIRECTORY / f"{name}.ipynb").read_bytes()))


@pytest.mark.notebooks
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.network] * (x in NETWORK_NOTEBOOKS)) for x in NOTEBOOK_NAMES]
)
def test_notebook_runs_at_reduced_size(name, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("JITGEMM_SMALL_NOTEBOOKS", "1")
    notebook = nbformat.read(NOTEBOOK_DIRECTORY / f"{name}.ipynb", nbformat.NO_CONVERT)
    assert_clean_outputs(nbclient.execute(notebook, cwd=str(NOTEBOOK_DIRECTORY)))
