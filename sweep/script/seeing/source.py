"""Look at the source code around a line that is running."""

import ast
import functools
import linecache
from typing import Any

LOOPS = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@functools.cache
def _nodes_in(file: str) -> list[Any]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # it has been edited since it was loaded
        return []
    return [node for node in ast.walk(tree) if isinstance(node, (ast.stmt, *LOOPS))]


def nodes_around(file: str, line: int) -> list[Any]:
    """The statements and comprehensions that hold the line, from its own function inwards."""
    nodes = [node for node in _nodes_in(file) if node.lineno <= line <= node.end_lineno]
    functions = [place for place, node in enumerate(nodes) if isinstance(node, ast.FunctionDef)]
    return nodes[max(functions, default=0) :]


def is_called_after(file: str, line: int, name: str) -> bool:
    """Whether a later line of the same function, or of the module's own code, calls `name`."""
    function = next(
        (n for n in nodes_around(file, line)[:1] if isinstance(n, ast.FunctionDef)), None
    )
    simple = (n for n in _nodes_in(file) if n.lineno > line and not hasattr(n, "body"))
    for node in (each for each in simple if f"{name}(" in ast.unparse(each)):
        own = (n for n in nodes_around(file, node.lineno)[:1] if isinstance(n, ast.FunctionDef))
        if next(own, None) is function:
            return True
    return False
