"""How the code of `models/` is laid out, so that a family stays a short description."""

import ast
import graphlib
from pathlib import Path

import jaxformers
from jaxformers.models.registry import ARCHITECTURES

PACKAGE = Path(jaxformers.__file__).parent
MODELS = PACKAGE / "models"


def nodes(file):
    return ast.walk(ast.parse(file.read_text("utf-8")))


def test_no_import_is_circular_even_for_types():
    def imported(file):
        imports = [node for node in nodes(file) if isinstance(node, ast.ImportFrom)]
        return {
            name for node in imports for name in (node.module, *(f"{node.module}.{one.name}" for one in node.names))
        }

    files = {".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts): file for file in MODELS.rglob("*.py")}
    graph = {name: imported(file) & files.keys() for name, file in files.items()}
    assert "jaxformers.models.forward" in graph["jaxformers.models.model"]
    graphlib.TopologicalSorter(graph).prepare()


def test_only_a_familys_own_file_and_the_registry_hold_its_name():
    """Kinds of tokenizer share some names, and TurboTransformers' format is BERT's alone."""
    holders = {
        file.relative_to(PACKAGE).as_posix()
        for file in PACKAGE.rglob("*.py")
        if file.parent.name not in ("families", "text", "constraints")
        and any(isinstance(node, ast.Constant) and node.value in ARCHITECTURES for node in nodes(file))
    }
    assert holders == {"models/registry.py", "checkpoints/reading/turbo.py"}


def test_a_family_is_under_100_lines_unless_it_brought_a_layer():
    long = {file.stem for file in (MODELS / "families").glob("*.py") if file.read_text("utf-8").count("\n") >= 100}
    assert long <= {"bart", "deberta", "modernbert", "t5"}
