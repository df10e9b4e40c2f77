"""The notebooks run, and what is stored of them is fit to read."""

import json
import re
from pathlib import Path

import pytest

from tests.resources import on_hub, reference

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def pictures(notebook):
    return sum(
        "image/png" in output.get("data", {}) for cell in notebook["cells"] for output in cell.get("outputs", [])
    )


@each_notebook
def test_stored_notebook_is_small_and_clean(path):
    text = path.read_text("utf-8")
    assert len(text) < 300_000
    assert pictures(json.loads(text)) > 0
    assert not re.search(r'"stderr"|"output_type": "error"|site-packages|[\s"\'(]/(tmp|home|root|Users)/', text)


@pytest.mark.sweep
@pytest.mark.hub
@pytest.mark.slow
@each_notebook
def test_notebook_runs(path, tmp_path):
    nbformat, nbclient, _ = map(pytest.importorskip, ("nbformat", "nbclient", "matplotlib"))
    notebook = nbformat.read(path, 4)
    code, stored = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code"), pictures(notebook)
    if "import transformers" in code:
        reference("torch")
    for name in set(re.findall(r'"((?:HuggingFaceTB|openai-community|sentence-transformers)/[\w.-]+)"', code)):
        on_hub(name)
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    assert pictures(notebook) == stored
