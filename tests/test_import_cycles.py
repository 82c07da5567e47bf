"""The import graph must be acyclic, including function-level and `TYPE_CHECKING` imports."""

import ast
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "pyg_textgnn"


def build_import_graph(package):
    """Map each module in the directory `package` to the modules of that package that it imports."""
    paths = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in package.rglob("*.py")
    }
    imports = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                imports[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{module} has a relative import"
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                imports[module] |= {name if name in paths else node.module for name in names}
    return {module: imported & paths.keys() for module, imported in imports.items()}


def test_import_graph_is_acyclic():
    TopologicalSorter(build_import_graph(PACKAGE)).prepare()


def test_function_level_import_cycle_is_detected(tmp_path):
    package = tmp_path / "sample"
    package.mkdir()
    (package / "__init__.py").write_text("from sample import module")
    (package / "module.py").write_text("def import_name():\n    from sample import NAME")
    with pytest.raises(CycleError):
        TopologicalSorter(build_import_graph(package)).prepare()


def test_networks_import_only_the_public_operators():
    for module, imported in build_import_graph(PACKAGE).items():
        if module.startswith("pyg_textgnn.nn"):
            assert not [name for name in imported if name.startswith("pyg_textgnn.ops.")], module
