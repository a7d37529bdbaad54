"""CTC and HuBERT: each clip gets its own labels, in the stock task's batches."""

import argparse
import codecs
import importlib.util
import json
import pickle
import shlex
import zipfile
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fairseq_ext.cli import preview, vocab
from fairseq_ext.formats.manifests import read_manifest
from support.corpora import assert_same, batches, iterator, set_up, write_recipe
from support.labelled_speech import (
    CTC,
    LABEL_RATE,
    UNITS,
    hubert_task,
    write_clips,
    write_dictionary,
    write_folder,
)
from support.speech import WAV2VEC, write_speech

pytestmark = pytest.mark.slow

BOTH = "train: {corpora: {a: {task: a}, f: {task: f%s}}}"
ALL_TASKS = pytest.mark.parametrize("kind", ["ltr", "km", None])
TASKS = pytest.mark.parametrize("kind", ["ltr", "km"])


def task_of(kind, folder, recipe=None, *, data="a", stock=False, **options):
    """Set up CTC for letters, HuBERT for units, or wav2vec for no labels."""
    if recipe:
        options["recipe"] = str(write_recipe(folder, recipe))
    prefix = "" if stock else "ext_"
    if kind == "km":
        return hubert_task(f"{prefix}hubert_pretraining", folder / data, **options)
    flags = " ".join(f"--{k.replace('_', '-')} {v}" for k, v in options.items())
    name = f"audio_finetuning {CTC}" if kind else f"audio_pretraining {WAV2VEC}"
    return set_up(f"{folder / data} --task {prefix}{name} {flags}")


def labels_of(task, split="train"):
    """Return each row's labels as text, read back through the task's dictionary."""
    [words] = task.ext_schema.label_dictionaries().values()
    rows = task.load_dataset(split)
    found = (row["label"] if "label" in row else row["label_list"][0] for row in rows)
    return [" ".join(words[i] for i in ids) for ids in found]


def figures_of(task, split="train"):
    itr = iterator(task, split, max_tokens=60_000)
    return itr.planner.figures(itr.plan, [])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("ltr", {}),
        ("ltr", {"min_sample_size": 2000, "normalize": ""}),
        ("km", {"random_crop": False}),
        ("km", {"random_crop": False, "max_sample_size": 3000, "max_keep_size": 3800}),
        ("km", {"pad_audio": True, "min_sample_size": 2000}),
        ("km", {"pad_audio": True, "labels": ["km", "ltr"], "label_rate": -1.0}),
        (
            "km",
            {"fine_tuning": True, "single_target": True, "pad_audio": True}
            | {"labels": ["ltr"], "label_rate": -1.0},
        ),
    ],
)
@pytest.mark.parametrize("recipe", [None, "train: {task: a}"])
def test_one_folder_gives_the_stock_tasks_batches(tmp_path, kind, options, recipe):
    write_folder(tmp_path / "a", 30)
    limits = {"max_tokens": 12_000, "required_batch_size_multiple": 1}
    stock = batches(task_of(kind, tmp_path, stock=True, **options), **limits)
    ours = task_of(kind, tmp_path, recipe, batch_order="stock", **options)
    assert len(stock) > 3
    assert_same(batches(ours, **limits), stock)


@TASKS
def test_each_corpus_has_its_own_labels(tmp_path, kind):
    a, f = write_folder(tmp_path / "a", 40), write_folder(tmp_path / "f", 40)
    options = {"label_dir": str(tmp_path / "a")} if kind == "km" else {}
    task = task_of(kind, tmp_path, BOTH % "", **options)
    assert a[kind] != f[kind]
    assert labels_of(task) == a[kind] + f[kind]
    copy = pickle.loads(pickle.dumps(task.dataset("train")))
    assert_same(copy[47], task.dataset("train")[47])


@TASKS
def test_labels_come_from_a_nodes_label_dir(tmp_path, kind):
    a, f = write_folder(tmp_path / "a", 5), write_folder(tmp_path / "f", 6)
    (tmp_path / "labels").mkdir()
    (tmp_path / f"f/train.{kind}").rename(tmp_path / f"labels/train.{kind}")
    task = task_of(kind, tmp_path, BOTH % ", label_dir: labels")
    assert labels_of(task) == a[kind] + f[kind]
    with pytest.raises(FileNotFoundError, match="corpus 'f'.*`label_dir`"):
        task_of(kind, tmp_path, BOTH % "").load_dataset("train")


def test_the_tasks_label_dir_serves_its_own_folder_alone(tmp_path):
    write_folder(tmp_path / "a", 5)
    second, f = write_folder(tmp_path / "second", 5), write_folder(tmp_path / "f", 5)
    task = task_of("km", tmp_path, BOTH % "", label_dir=str(tmp_path / "second"))
    assert labels_of(task) == second["km"] + f["km"]


@TASKS
def test_a_reversed_dictionary_needs_remap(tmp_path, kind):
    a, f = write_folder(tmp_path / "a", 5), write_folder(tmp_path / "f", 5)
    path = tmp_path / f"f/dict.{kind}.txt"
    path.write_text("\n".join(path.read_text().splitlines()[::-1]))
    with pytest.raises(ValueError, match="corpus 'f'.*id 4 is .*`remap: true`"):
        task_of(kind, tmp_path, BOTH % "").load_dataset("train")
    task = task_of(kind, tmp_path, BOTH % ", remap: true")
    assert labels_of(task) == a[kind] + f[kind]


def test_other_tasks_refuse_the_keys_for_labels(tmp_path):
    write_speech(tmp_path / "a", "audio_pretraining", 2)
    recipe = write_recipe(tmp_path, "train: {task: a, label_dir: a}")
    task = set_up(
        f"{tmp_path} --task ext_audio_pretraining --recipe {recipe} {WAV2VEC}"
    )
    with pytest.raises(ValueError, match="`label_dir` on a `task` node is for"):
        task.load_dataset("train")


@TASKS
def test_a_length_bound_names_its_field(tmp_path, kind):
    lines = write_folder(tmp_path / "a", 12)[kind]

    def kept(bound):
        recipe = f"train: {{task: a, filter: {{max_length: {bound}}}}}"
        return labels_of(task_of(kind, tmp_path, recipe))

    middle = sorted(len(line.split()) for line in lines)[5]
    assert kept("{label: 100}") == lines
    assert kept(f"{{label: {middle}}}") == [
        s for s in lines if len(s.split()) <= middle
    ]
    with pytest.raises(
        ValueError, match="'nonsense', but the fields are source, label"
    ):
        kept("{nonsense: 100}")


def test_batch_buckets_are_refused_for_a_recipe_and_work_without(tmp_path):
    write_folder(tmp_path / "a", 12)
    task = task_of("ltr", tmp_path, "train: {task: a}", num_batch_buckets=2)
    with pytest.raises(ValueError, match="--num-batch-buckets cannot be honoured"):
        task.load_dataset("train")
    found = batches(task_of("ltr", tmp_path, num_batch_buckets=2), max_tokens=9000)
    assert len({batch["net_input"]["source"].shape[1] for batch in found}) == 2


@ALL_TASKS
@pytest.mark.parametrize("recipe", [None, "train: {task: a}"])
@pytest.mark.parametrize("order", ["compact", "stock"])
def test_an_empty_clip_is_dropped_and_counted(tmp_path, kind, recipe, order):
    write_folder(tmp_path / "a", 1)
    write_clips(tmp_path / "a", [8000, 0, 50_000, 9000])
    task = task_of(kind, tmp_path, recipe, batch_order=order)
    [batch] = batches(task, max_tokens=200_000)
    assert batch["net_input"]["source"].shape == (3, 50_000 if kind == "ltr" else 8000)
    assert figures_of(task)["train"]["drops"] == {
        "empty clip": {"rows": 1, "tokens": 0}
    }


@TASKS
def test_skipped_clips_take_their_labels_with_them(tmp_path, kind):
    write_folder(tmp_path / "a", 1)
    lines = write_clips(tmp_path / "a", [3000, 800, 0, 2400, 900, 70_000])[kind]
    task = task_of(kind, tmp_path, "train: {task: a}", min_sample_size=1000)
    assert labels_of(task) == [lines[0], lines[3], lines[5]]
    figures = figures_of(task)["train"]
    assert figures["drops"] == {
        "min_sample_size": {"rows": 3, "tokens": 1700},
        "length limit": {"rows": 1, "tokens": 70_000},
    }
    assert figures["hours"] == pytest.approx(5400 / 16_000 / 3600)


@TASKS
def test_shares_are_of_the_audio(tmp_path, kind):
    write_folder(tmp_path / "a", 150)
    write_folder(tmp_path / "f", 1)
    write_clips(tmp_path / "f", [1000] * 20)
    task = task_of(
        kind,
        tmp_path,
        "train: {weight_by: tokens, corpora: "
        "{a: {task: a, weight: 70}, f: {task: f, weight: 30}}}",
    )
    samples = Counter()
    for batch in batches(task, max_tokens=None, max_sentences=1):
        samples[int(batch["corpus"])] += batch["net_input"]["source"].numel()
    assert samples[1] / samples.total() == pytest.approx(0.3, abs=0.01)
    assert figures_of(task)["f"]["hours"] == pytest.approx(samples[1] / 16_000 / 3600)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: (text + "\n\n").encode(),
        lambda text: text.rstrip("\n").replace("\t", " ").encode("utf-16"),
        str.encode,
    ],
)
@pytest.mark.parametrize("task", ["ltr", "km"])
def test_files_are_read_as_people_save_them(tmp_path, task, save):
    """Stock HuBERT gives each line with an accent the start of the next as well."""
    lines = write_folder(tmp_path / "a", 6, letters="ÄÖß")["ltr"]
    for name in ("train.tsv", "train.ltr", "dict.ltr.txt"):
        path = tmp_path / "a" / name
        path.write_bytes(save(path.read_text("utf-8")))
    options = {"labels": ["ltr"], "label_rate": -1.0} if task == "km" else {}
    assert labels_of(task_of(task, tmp_path, **options)) == lines


@given(
    st.lists(
        st.tuples(
            st.text("aé 1,/.", min_size=1).map(lambda name: f"x{name}.wav"),
            st.integers(0, 10**9),
            st.sampled_from(["\t", " ", ",", "\t\t", '"\t"']),
            st.sampled_from(["\n", "\r\n", " \n", "\n\n", ".0\n", '"\n']),
        ),
        min_size=1,
    )
)
def test_any_spelling_of_a_manifest_gives_the_clean_one(tmp_path, rows):
    path = tmp_path / f"{abs(hash(str(rows)))}.tsv"
    typed = "".join(f"{name}{gap}{size}{end}" for name, size, gap, end in rows)
    path.write_bytes(f"/my audio\n{typed}".encode())
    manifest = read_manifest(path)
    assert manifest.root == "/my audio"
    assert manifest.names.to_pylist() == [name for name, *_ in rows]
    lines = f"/my audio\n{typed}".split("\n")
    assert all(
        row[0] in lines[n - 1] for row, n in zip(rows, manifest.lines, strict=True)
    )
    assert manifest.sizes.tolist() == [size for _, size, *_ in rows]


@TASKS
@pytest.mark.parametrize(
    ("file", "edit", "message"),
    [
        ("labels", lambda lines: lines[1:], "has 4 lines, but .* lists 5 clips"),
        ("labels", lambda lines: ["", *lines], "has 6 lines, but .* lists 5 clips"),
        ("tsv", lambda lines: lines[1:], "first line must be the folder"),
        ("tsv", lambda lines: lines[:1], "lists no clips"),
        ("tsv", lambda lines: [*lines[:2], "x.wav\t1.5"], "line 3: expected a file"),
        ("tsv", lambda lines: [lines[0], "x.wav\t16,000"], "line 2: expected a file"),
        ("tsv", lambda lines: [lines[0], "x.wav\t1\t16"], "line 2: expected a file"),
    ],
)
def test_files_that_do_not_match_are_refused(tmp_path, kind, file, edit, message):
    write_folder(tmp_path / "a", 5)
    path = tmp_path / f"a/train.{kind if file == 'labels' else file}"
    path.write_text("\n".join(edit(path.read_text().splitlines())))
    with pytest.raises(ValueError, match=message):
        task_of(kind, tmp_path, "train: {task: a}").load_dataset("train")


def edit_manifest(folder, edit):
    write_folder(folder / "a", 5)
    path = folder / "a/train.tsv"
    path.write_text("\n".join(edit(path.read_text().splitlines())))


@pytest.mark.parametrize("recipe", [None, "train: {task: a}"])
def test_pretraining_reads_any_spelling_of_a_manifest(tmp_path, recipe):
    write_folder(tmp_path / "a", 5)
    clean = batches(task_of(None, tmp_path, recipe), max_tokens=9000)
    edit_manifest(tmp_path, lambda rows: [f"\ufeff{rows[0]},", "", *rows[1:], "", ""])
    assert_same(batches(task_of(None, tmp_path, recipe), max_tokens=9000), clean)


@ALL_TASKS
@pytest.mark.parametrize("recipe", [None, "train: {task: a}"])
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda rows: ["audio", *rows[1:]], "audio/0train.wav.*the whole path"),
        (lambda rows: [*rows[:-1], "Total\t9000"], "a/Total, which is missing"),
    ],
)
def test_audio_that_is_missing_is_named(tmp_path, kind, recipe, edit, message):
    edit_manifest(tmp_path, edit)
    with pytest.raises(FileNotFoundError, match=message):
        task_of(kind, tmp_path, recipe).load_dataset("train")


@ALL_TASKS
def test_a_manifest_with_wrong_lengths_is_refused(tmp_path, kind):
    edit_manifest(tmp_path, list)
    task_of(kind, tmp_path).load_dataset("train")
    edit_manifest(tmp_path, lambda rows: [rows[0], *(f"{row}0" for row in rows[1:])])
    with pytest.raises(ValueError, match="but its manifest says"):
        task_of(kind, tmp_path).load_dataset("train")


def test_clips_may_lie_in_a_zip_file(tmp_path):
    lines = write_folder(tmp_path / "a", 3)
    before, rows = batches(task_of("ltr", tmp_path), max_tokens=9000), lines["tsv"][:1]
    with zipfile.ZipFile(tmp_path / "a/all.zip", "w") as archive:
        for name, size in map(str.split, lines["tsv"][1:]):
            audio = (tmp_path / "a" / name).read_bytes()
            archive.writestr(name, audio)
            rows.append(
                f"all.zip:{archive.fp.tell() - len(audio)}:{len(audio)}\t{size}"
            )
    (tmp_path / "a/train.tsv").write_text("\n".join(rows))
    assert_same(batches(task_of("ltr", tmp_path), max_tokens=9000), before)


@ALL_TASKS
def test_clips_are_brought_to_the_tasks_sample_rate(tmp_path, kind):
    clips = write_folder(tmp_path / "a", 2)["tsv"][1:]
    task = task_of(kind, tmp_path, "train: {task: a}", sample_rate=8000)
    assert [len(row["source"]) for row in task.load_dataset("train")] == [
        (int(clip.split()[1]) + 1) // 2 for clip in clips
    ]


def test_units_at_another_rate_are_refused(tmp_path):
    write_folder(tmp_path / "a", 8)
    task_of("km", tmp_path).load_dataset("train")
    with pytest.raises(ValueError, match="8 of 8 lines do not last as long as their"):
        task_of("km", tmp_path, label_rate=LABEL_RATE / 4).load_dataset("train")


@TASKS
def test_other_labels_change_the_checksum(tmp_path, kind):
    def settings():
        return (
            task_of(kind, tmp_path, "train: {task: a}")
            .load_dataset("train")
            .split_settings
        )

    lines, before = write_folder(tmp_path / "a", 20)[kind], settings()
    assert settings() == before
    lines[1], lines[2] = lines[2], lines[1]
    (tmp_path / f"a/train.{kind}").write_text("\n".join(lines))
    assert settings() != before


def test_wer_asks_for_its_library_before_training(tmp_path, monkeypatch):
    write_folder(tmp_path / "a", 2)
    task = task_of("ltr", tmp_path)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match="pip install editdistance"):
        task.build_criterion(argparse.Namespace(_name="ctc"))


def test_vocab_builds_one_dictionary_over_all_corpora(tmp_path, capsys):
    a = write_folder(tmp_path / "a", 9, letters="CBA")
    f = write_folder(tmp_path / "f", 9, letters="AÉZ", units=range(UNITS + 2))
    for path in (tmp_path / "f").glob("dict*"):
        path.unlink()
    recipe = write_recipe(tmp_path, BOTH % "" + "\nvalid: {task: a}")
    flags = f"--recipe {recipe} --dest {tmp_path / 'v'} --task"
    vocab.main(f"{flags} ext_audio_finetuning".split())
    counts = Counter(" ".join(a["ltr"] + f["ltr"]).split())
    added = sorted("ÉZ", key=lambda letter: (-counts[letter], letter))
    assert (tmp_path / "v/dict.ltr.txt").read_text("utf-8").splitlines() == [
        f"{symbol} {counts[symbol]}" for symbol in [*"|CBA", *added]
    ]
    with pytest.raises(FileExistsError, match="--force"):
        vocab.main(f"{flags} ext_hubert_pretraining --labels km,ltr".split())
    vocab.main(f"{flags} ext_hubert_pretraining --labels km".split())
    for kind in ("ltr", "km"):
        task = task_of(kind, tmp_path, BOTH % "", data="v")
        assert labels_of(task) == a[kind] + f[kind]


@pytest.mark.parametrize(
    ("task", "flags", "kind"),
    [
        ("audio_finetuning", "--labels ltr", "ltr"),
        ("hubert_pretraining", f"--labels '[\"km\"]' --label-rate {LABEL_RATE}", "km"),
    ],
)
def test_the_preview_shows_hours_unknowns_and_labels(
    tmp_path, capsys, task, flags, kind
):
    a = write_folder(tmp_path / "a", 9, letters="ABC")
    write_folder(tmp_path / "f", 9)
    write_dictionary(tmp_path / "v/dict.ltr.txt", "|AB")
    write_dictionary(tmp_path / "v/dict.km.txt", range(UNITS - 1))
    recipe = write_recipe(
        tmp_path, "train: {task: a, remap: true}\nvalid: {task: f, remap: true}"
    )
    line = f"{tmp_path / 'v'} --task ext_{task} {flags} --recipe {recipe} --json"
    preview.main(shlex.split(f"{line} --max-tokens 9000"))
    figures = json.loads(capsys.readouterr().out)["splits"]["train"]["corpora"]["train"]
    sizes = [int(row.split("\t")[1]) for row in a["tsv"][1:]]
    symbols, lacking = " ".join(a[kind]).split(), "C" if kind == "ltr" else "9"
    assert figures["hours"] == pytest.approx(np.sum(sizes) / 16_000 / 3600)
    assert figures["unknown_rate"] == pytest.approx(
        symbols.count(lacking) / len(symbols)
    )
    shown = {example["label"] for example in figures["examples"]}
    assert shown and shown <= {line.replace(lacking, "<unk>") for line in a[kind]}
