import ast
import graphlib
from collections import defaultdict
from pathlib import Path

import quantkit


def test_imports_run_one_way():
    """Between the package's top-level modules and folders. The root's own names are looked up lazily."""
    root, needs = Path(quantkit.__file__).parent, defaultdict(set)
    for path in root.rglob("*.py"):
        part = path.relative_to(root).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and (parts := node.module.split("."))[0] == "quantkit":
                needs[part] |= {*(parts[1:2] or (name.name for name in node.names))} - {part}
    order = list(graphlib.TopologicalSorter(needs).static_order())
    assert order.index("processors") < order.index("loopers") < order.index("quantization")
