import multiprocessing
import os
import resource
import signal

import pytest
from fairseq.data import Dictionary

from fairseq_ext.core.indexed import IndexedFile
from fairseq_ext.formats import streams
from fairseq_ext.formats.texts import FileText
from fairseq_ext.tokenizers import make_tokenizer, token_cache
from fairseq_ext.tokenizers.encoder import Encoder, RowShape

FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FAIRSEQ_EXT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "v2" / "tokens"


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "train.txt"
    path.write_text("a b\nb\n" * 100)
    return path


def tokenize(path, tokenizer=None, symbols="ab", workers=None, **shape):
    dictionary = Dictionary(extra_special_symbols=symbols)
    encoder = Encoder(dictionary, make_tokenizer(tokenizer), RowShape(**shape))
    return token_cache.tokenize([FileText(path)], encoder, workers=workers)[0]


def tokens(entry):
    return IndexedFile(entry.prefix()).tokens.tolist()


def declared(function):
    function.cache_key = "test"
    return function


def run_together(*functions):
    processes = [FORK.Process(target=function) for function in functions]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def test_the_key_is_content_dictionary_tokenizer_and_options(text, tmp_path):
    first = tokenize(text)
    assert tokenize(text.rename(tmp_path / "moved")) == first
    text.write_text("b a\nb\n" * 100)
    others = [
        tokenize(text),
        tokenize(text, symbols="ba"),
        tokenize(text, str.split),
        tokenize(text, bos=True),
    ]
    assert len({first, *others}) == 5


def test_a_function_that_reads_a_file_is_never_stale(text, tmp_path, cache):
    word = tmp_path / "word"
    for symbol, index in ("a", 4), ("b", 5), ("a", 4):
        word.write_text(symbol)
        assert tokens(tokenize(text, lambda line: [word.read_text()]))[0] == index
    assert sum(path.is_dir() for path in cache.iterdir()) == 2


def test_one_process_builds_while_the_others_wait(text, tmp_path):
    @declared
    def split(line):
        with open(tmp_path / "calls", "a") as calls:
            calls.write(".")
        return line.split()

    assert run_together(*[lambda: tokenize(text, split)] * 3) == [0, 0, 0]
    assert (tmp_path / "calls").stat().st_size == 200


def test_a_killed_build_is_not_trusted_and_is_cleared_away(text, cache, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 64)

    def killed():
        parent = os.getpid()
        die = declared(lambda line: os.kill(parent, signal.SIGKILL) or [])
        tokenize(text, die, workers=2)

    assert run_together(killed) == [-signal.SIGKILL]
    assert list(cache.glob("*.partial"))
    (cache / "abandoned.partial").mkdir()
    assert (
        tokens(tokenize(text, declared(lambda s: s.split()))) == [4, 5, 2, 5, 2] * 100
    )
    assert not list(cache.glob("*.partial"))


def test_a_full_disk_is_reported_and_leaves_no_entry(text, cache):
    def cramped():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
        with pytest.raises(OSError, match="FAIRSEQ_EXT_CACHE"):
            tokenize(text)

    assert run_together(cramped) == [0]
    assert not any(path.is_dir() for path in cache.iterdir())


@pytest.mark.parametrize("name", ["tokens0.bin", "tokens0.idx", "rows", "checksum"])
@pytest.mark.parametrize("damage", [lambda b: b[:-2], lambda b: bytes(len(b))])
def test_a_damaged_entry_is_rebuilt(text, name, damage):
    file = tokenize(text).folder / name
    good = file.read_bytes()
    file.write_bytes(damage(good))
    assert (tokenize(text).folder / name).read_bytes() == good


@pytest.mark.parametrize("tokenizer", [None, lambda line: line.split()])
def test_several_workers_keep_the_order(tmp_path, monkeypatch, tokenizer):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 64)
    words = [str(n) for n in range(1000)]
    (tmp_path / "n").write_text("\n".join(words))
    entry = tokenize(tmp_path / "n", tokenizer, words, workers=3, eos=False)
    assert tokens(entry) == list(range(4, 1004))


def test_a_failure_in_a_worker_names_the_line(text, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 64)
    text.write_text("1\n" * 150 + "x\n1\n")
    with pytest.raises(ValueError, match="train.txt, line 151: .*invalid literal"):
        tokenize(text, lambda line: [str(int(line))], workers=2)


def test_a_file_that_changes_during_the_build_is_refused(text, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 4)

    def split(line):
        os.utime(text, (0, 0))
        return line.split()

    with pytest.raises(ValueError, match="changed while it was being read"):
        tokenize(text, split, workers=1)


def test_nothing_is_written_beside_the_data(tmp_path, text):
    folder = tmp_path / "read-only"
    folder.mkdir()
    path = text.rename(folder / "a")
    folder.chmod(0o555)
    assert len(tokens(tokenize(path))) == 500
    assert list(folder.iterdir()) == [path]
    folder.chmod(0o755)
