import ast

import pytest

from support.commands import PLUGIN

LAYERS = [
    {"cli"},
    {"preview", "adopt"},
    {"tasks"},
    {"loader"},
    {"epochs", "metrics"},
    {"recipe"},
    {"augment", "transforms", "collators", "workers", "testing"},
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


def uses_of_a_task(source):
    """Return the places where code takes a task, or reads a member of one."""
    found = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(attr=name) | ast.arg(arg=name) | ast.Name(id=name):
                is_task = name.lstrip("_") in ("task", "cfg")
            case ast.Call(func=ast.Name(id="getattr" | "hasattr"), args=[_, name, *_]):
                name = getattr(name, "value", "")
                is_task = name == "task"
            case ast.ImportFrom(module=str(name)):
                is_task = name.startswith("fairseq.tasks")
            case _:
                continue
        if is_task or str(name).lstrip("_").startswith("ext_"):
            found.append((node.lineno, name))
    return found


def test_nothing_in_recipes_reaches_into_a_task():
    paths = list((PLUGIN / "recipe").rglob("*.py"))
    uses = {path.name: uses_of_a_task(path.read_text()) for path in paths}
    assert "builder.py" in uses
    assert {name: found for name, found in uses.items() if found} == {}


@pytest.mark.parametrize(
    "source",
    [
        "def build(task): ...",
        "schema.task.source_dictionary",
        "owner.ext_splits.load('valid')",
        "getattr(owner, 'ext_card', None)",
        "from fairseq.tasks import FairseqTask",
    ],
)
def test_each_way_of_reaching_into_a_task_is_seen(source):
    assert uses_of_a_task(source)
