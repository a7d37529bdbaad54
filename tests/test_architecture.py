import ast

from support.commands import PLUGIN

LAYERS = [
    {"cli"},
    {"preview", "adopt"},
    {"tasks"},
    {"epochs", "metrics"},
    {"recipe"},
    {"augment", "transforms", "collators", "loader", "workers", "testing"},
    {"datasets"},
    {"samples", "tokenizers"},
    {"formats"},
    {"cache"},
    {"core"},
    {"compat"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and not node.level:
            yield from (
                f"{node.module}.{alias.name}".split(".") for alias in node.names
            )
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def test_imports_run_one_way():
    faults = []
    for path in set(PLUGIN.rglob("*.py")) - {PLUGIN / "__init__.py"}:
        layer = path.relative_to(PLUGIN).parts[0].removesuffix(".py")
        for package, *rest in imports_of(path):
            goes_up = package == "fairseq_ext" and DEPTH[rest[0]] < DEPTH[layer]
            if goes_up or (layer == "core" and package in ("torch", "fairseq")):
                faults.append((path.name, package, *rest))
    assert not faults
