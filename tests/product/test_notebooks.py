from pathlib import Path

import pytest

nbformat = pytest.importorskip("nbformat")
nbclient = pytest.importorskip("nbclient")

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))


def pictures(notebook):
    outputs = [each for cell in notebook.cells for each in cell.get("outputs", ())]
    return sum("image/png" in each.get("data", ()) for each in outputs)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws_its_pictures(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    stored = pictures(notebook)
    nbclient.NotebookClient(notebook, timeout=600).execute(cwd=str(tmp_path))
    assert pictures(notebook) == stored > 0
    assert path.stat().st_size < 400_000
