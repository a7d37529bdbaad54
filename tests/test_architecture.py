import ast
from graphlib import CycleError, TopologicalSorter

import pytest

from fairseq_ext.corpus.contract import Source
from support.commands import PLUGIN

LAYERS = [
    {"cli"},
    {"preview", "adopt", "by_line"},
    {"tasks"},
    {"loader"},
    {"epochs", "metrics"},
    {"resume"},
    {"planning"},
    {"recipe"},
    {"augment", "transforms", "workers", "testing"},
    {"datasets"},
    {"mix"},
    {"corpus"},
    {"collators"},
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


#: ``.map``, ``.filter`` and ``.collate`` return subclasses of the class that has them.
CHAINING = {
    ("corpus.view", f"datasets.{name}") for name in ("mapped", "filtered", "collating")
}
MODULES = {
    ".".join(path.relative_to(PLUGIN).with_suffix("").parts).removesuffix(
        ".__init__"
    ): path
    for path in PLUGIN.rglob("*.py")
    if path != PLUGIN / "__init__.py"
}


def import_graph():
    """Return the modules that each one imports: also in functions, or for types."""
    graph = {}
    for name, path in MODULES.items():
        ours = [rest for package, *rest in imports_of(path) if package == "fairseq_ext"]
        found = (
            next(m for m in (".".join(r), ".".join(r[:-1])) if m in MODULES)
            for r in ours
        )
        graph[name] = {other for other in found if (name, other) not in CHAINING}
    return graph


def test_imports_run_one_way():
    def depth(module):
        return DEPTH[module.partition(".")[0]]

    graph = import_graph()
    assert [(a, b) for a in graph for b in graph[a] if depth(b) < depth(a)] == []


def test_no_imports_run_in_a_circle():
    graph = import_graph()
    assert "corpus.record" in graph["mix.record"]
    TopologicalSorter(graph).prepare()
    graph["corpus.record"].add("mix.record")
    with pytest.raises(CycleError):
        TopologicalSorter(graph).prepare()


def test_core_needs_neither_torch_nor_fairseq():
    packages = {p for path in PLUGIN.glob("core/*.py") for p, *_ in imports_of(path)}
    assert "numpy" in packages
    assert not packages & {"torch", "fairseq"}


def test_no_code_asks_which_of_our_datasets_it_has():
    """It may only ask whether a dataset is ours at all."""
    classes = [Source]
    for cls in classes:
        classes += [
            c for c in cls.__subclasses__() if c.__module__.startswith("fairseq_ext.")
        ]
    names = {cls.__name__ for cls in classes} - {"Source", "DatasetView"}
    assert {"Corpus", "Mix", "Split"} <= names
    found = [
        (module, node.lineno)
        for module, path in MODULES.items()
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call)
        and getattr(node.func, "id", "") in ("isinstance", "issubclass")
        and names & {getattr(part, "id", "") for part in ast.walk(node.args[1])}
    ]
    assert found == []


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
