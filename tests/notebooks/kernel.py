"""A real Jupyter kernel."""

import nbformat
from nbclient import NotebookClient


def executed(notebook, folder, **options):
    """Each code cell's outputs."""
    client = NotebookClient(notebook, kernel_name="python3", resources={"metadata": {"path": folder}}, **options)
    client.execute()
    return [cell.outputs for cell in notebook.cells if cell.cell_type == "code"]


def shown(cells, folder):
    """What each cell prints, returns or raises, as text."""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell.strip()) for cell in cells])
    return [
        "".join(out.get("text") or "\n".join(out.get("traceback", ())) or out.data["text/plain"] for out in outputs)
        for outputs in executed(notebook, folder, allow_errors=True)
    ]
