import functools
import os
import re

import pytest

from fairseq_ext.cache import file_digests
from fairseq_ext.cache.file_digests import file_digest
from fairseq_ext.cache.fingerprint import function_key


def key_of(source, **scope):
    exec(source, scope)
    return function_key(scope["f"])


@pytest.mark.parametrize(
    "template",
    [
        "f = lambda s: s.split(X)",
        "def f(s, on=X): return s.split(on)",
        "def f(s, *, on=X): return s.split(on)",
        "f = (lambda on: lambda s: s.split(on))(X)",
        "ON = {'a': [X]}\nf = lambda s: [s.split(o) for o in ON['a'] if ON]",
        "def g(s): return g(s[1:]) if s else X\nf = lambda s: g(s)",
        "import re\nP = re.compile(X)\nf = lambda s: P.split(s)",
        "import re\nf = re.compile(X).split",
        "import functools\nf = functools.partial(str.split, sep=X)",
        "def f(s): return s.split(f.on)\nf.on = X",
    ],
)
def test_a_key_follows_all_that_the_function_uses(template):
    first, again, other = (
        key_of(template.replace("X", x)) for x in ("'a'", "'a'", "'b'")
    )
    assert first is not None
    assert first == again != other


@pytest.mark.parametrize(
    "source",
    [
        "f = lambda s: open('stop').read().split()",
        "import os\nf = lambda s: s.split(os.environ['ON'])",
        "def f(s):\n import mine\n return mine.cut(s)",
        "import builtins\nf = lambda s: builtins.open(s)",
        "class A:\n def cut(self, s): return s.split()\nf = A().cut",
        "f = lambda s: defined_later(s)",
    ],
)
def test_a_function_with_hidden_inputs_has_no_key(source):
    assert key_of(source) is None


def test_a_declared_key_is_trusted_and_library_functions_have_one():
    assert key_of("f = lambda s: open(s)\nf.cache_key = 'v1'") is not None
    functions = str.lower, str.upper, functools.partial(re.findall, r"\w+")
    assert len({None, *map(function_key, functions)}) == 4


@pytest.mark.parametrize(
    "template",
    [
        "f = lambda s: open(s).read().split(X)",
        "def make(on): return lambda s: open(s).read().split(on)\nf = make(X)",
        "def f(s, *, on=X): return open(s).read().split(on)",
        "import functools\nf = functools.partial(open, mode=X)",
        "class A:\n def __call__(self, s): return s\nf = A()\nf.on = X",
        "class A:\n def __call__(self, s): return s\nA.__qualname__ = X\nf = A()",
    ],
)
def test_two_functions_that_declare_one_key_each_have_their_own(template):
    first, again, other = (
        key_of(template.replace("X", x) + "\nf.cache_key = '1'")
        for x in ("'a'", "'a'", "'b'")
    )
    assert first is not None
    assert first == again != other


def test_a_declared_key_stands_for_state_that_changes():
    source = "seen = X\ndef f(s): seen.append(s)\nf.cache_key = '1'"
    assert key_of(source.replace("X", "[]")) == key_of(source.replace("X", "[1]"))


def test_a_file_is_hashed_again_even_if_its_date_is_set_back(tmp_path, monkeypatch):
    monkeypatch.setattr(file_digests, "_SETTLED_NANOSECONDS", 0)
    path = tmp_path / "a"
    path.write_text("one")
    before, state = file_digest(path), path.stat()
    assert file_digest(path) == before
    while path.stat().st_ctime_ns == state.st_ctime_ns:
        path.write_text("two")
        os.utime(path, ns=(state.st_atime_ns, state.st_mtime_ns))
    assert file_digest(path) != before
