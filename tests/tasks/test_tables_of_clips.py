"""Speech from tables: any format, stretches, bytes, and what is wrong with them."""

import io
import json
import os
import pickle
import shutil
import sys
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import torch

from fairseq_ext.cli import prepare, preview, vocab
from fairseq_ext.formats import audio
from fairseq_ext.tasks.speech.ctc_frames import Frames
from support.clips import KINDS, drops, pitch, sources, speech_task, tone, write_table
from support.corpora import assert_same, batches, iterator, set_up, write_recipe
from support.labelled_speech import write_dictionary
from support.speech import WAV2VEC

pytestmark = pytest.mark.slow

ALL_TASKS = pytest.mark.parametrize("kind", KINDS)
TABLE = "train: {records: clips.tsv}"


def rows_of(folder, recipe=TABLE, kind="ctc", split="train"):
    return speech_task(kind, folder, recipe).load_dataset(split)


def pitches(dataset):
    return [round(pitch(waveform), -1) for waveform in sources(dataset)]


def write_manifest(folder, table):
    clips = [f"{file}\t{frames}" for file, _, frames in table]
    (folder / "train.tsv").write_text("\n".join([str(folder), *clips, ""]))
    spelt = [" ".join(text.replace(" ", "|")) + " |" for _, text, _ in table]
    (folder / "train.ltr").write_text("\n".join([*spelt, ""]))


@pytest.mark.parametrize("kind", ["wav2vec", "ctc", "hubert"])
@pytest.mark.parametrize("recipe", [TABLE, "train: {task: .}", None])
@pytest.mark.parametrize("suffix", ["wav", "flac"])
def test_clips_at_16_khz_give_stocks_very_batches(tmp_path, kind, recipe, suffix):
    write_manifest(tmp_path, write_table(tmp_path, 40, suffix=suffix))
    limits = {"max_tokens": 30_000, "required_batch_size_multiple": 1}
    flags = "--normalize --enable-padding"  # Without padding, crops are random.
    stock = speech_task(kind, tmp_path, None, flags, stock=True, normalize=True)
    flags, options = f"{flags} --batch-order stock", {"batch_order": "stock"}
    ours = speech_task(kind, tmp_path, recipe, flags, normalize=True, **options)
    expected = batches(stock, **limits)
    assert len(expected) > 5
    assert_same(batches(ours, **limits), expected)


@ALL_TASKS
def test_a_table_survives_pickling_and_workers(tmp_path, kind):
    write_table(tmp_path, 12, rate=22_050, suffix="mp3")
    recipe = "train: {records: clips.tsv, map: [speed: [0.9, 1.1], noise: clips1.mp3]}"
    task = speech_task(kind, tmp_path, recipe)
    limits = {"max_tokens": 200 if kind == "s2t" else 30_000}
    assert_same(batches(task, num_workers=1, **limits), batches(task, **limits))
    copy = pickle.loads(pickle.dumps(task.dataset("train")))
    assert np.array_equal(sources(copy)[7], sources(task.dataset("train"))[7])


@pytest.mark.parametrize("rates", [[48_000], [8000, 16_000, 44_100]])
def test_a_manifest_at_other_rates_is_resampled(tmp_path, rates):
    table = []
    for row in range(6):
        rate = rates[row % len(rates)]
        soundfile.write(tmp_path / f"{row}.wav", tone(300, rate // 2, rate, 2), rate)
        table.append((f"{row}.wav", "ab", rate // 2))
    write_manifest(tmp_path, table)
    for recipe in "train: {task: .}", None:
        rows = rows_of(tmp_path, recipe)
        assert list(map(len, sources(rows))) == rows.sizes[:, 0].tolist() == [8000] * 6
        assert pitches(rows) == [300] * 6


def test_prepare_checks_every_clip_of_a_manifest_and_training_each_that_it_reads(
    tmp_path,
):
    write_manifest(tmp_path, write_table(tmp_path, 70))
    (tmp_path / "clips1.wav").unlink()  # The sample at the start has rows 0, 2 and 4.
    task = speech_task("ctc", tmp_path, "train: {task: .}")
    with pytest.raises(
        FileNotFoundError, match="train.tsv, line 3.*clips1.wav is miss"
    ):
        batches(task, max_tokens=30_000)
    line = f"{tmp_path} --task ext_audio_pretraining --recipe {tmp_path}/mix.yaml"
    with pytest.raises(FileNotFoundError, match="train.tsv, line 3: .*clips1.wav"):
        prepare.main(line.split())
    soundfile.write(tmp_path / "clips1.wav", tone(300, 100, 16_000), 16_000)
    with pytest.raises(ValueError, match="line 3: .* 100 samples, but its manifest"):
        prepare.main(line.split())


@pytest.fixture
def recording(tmp_path):
    """Four seconds at 8 kHz, of which second n is a tone of 300 + 100 n hertz."""
    seconds = [tone(300 + 100 * n, 8000, 8000) for n in range(4)]
    soundfile.write(tmp_path / "long.flac", np.concatenate(seconds), 8000)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "text", "fields"),
    [
        ("a.tsv", "audio\tstart\tend\ttext\n{0}\t2\t2.5\tab\n{0}\t0\t1\tb\n", "{}"),
        ("a.csv", "Audio;Start;Duration;Text\n{0};2;0,5;ab\n{0};0;1,0;b\n", "{}"),
        (
            "a.json",
            '{{"audio_filepath": "{0}", "offset": 2, "duration": 0.5, "text": "ab"}}\n'
            '{{"audio_filepath": "{0}", "duration": 1.0, "text": "b"}}\n',
            "{audio: audio_filepath, start: offset, duration: duration, text: text}",
        ),
    ],
)
def test_stretches_of_a_recording(recording, name, text, fields):
    (recording / name).write_text(text.format("long.flac"))
    fields = "" if fields == "{}" else f", fields: {fields}"
    rows = rows_of(recording, f"train: {{records: {name}{fields}}}")
    assert list(map(len, sources(rows))) == [8000, 16_000]
    assert pitches(rows) == [500, 300]


def test_stretches_are_not_taken_for_whole_files(recording):
    (recording / "a.csv").write_text("f,offset,text\nlong.flac,0,b\nlong.flac,1,b\n")
    with pytest.raises(ValueError, match="more than once.*Add `start: offset`"):
        rows_of(recording, "train: {records: a.csv, fields: {audio: f}}")


@pytest.mark.parametrize("as_struct", [True, False])
def test_bytes_in_parquet(tmp_path, as_struct):
    table = write_table(tmp_path, 5, rate=44_100, suffix="ogg")
    expected = sources(rows_of(tmp_path))
    cells = [(tmp_path / file).read_bytes() for file, *_ in table]
    if as_struct:  # As Hugging Face writes them. The last has only its path.
        cells = [{"bytes": cell, "path": "gone.ogg"} for cell in cells[:-1]]
        cells.append({"bytes": None, "path": table[-1][0]})
    columns = {"audio": cells, "text": [text for _, text, _ in table]}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    recipe = "train: {records: [a.parquet, a.parquet], filter: {unique: true}}"
    found = sources(rows_of(tmp_path, recipe))
    assert len(found) == 5 and all(map(np.array_equal, found, expected))


def test_files_that_encoders_leave_untidy(tmp_path):
    """An MP3 with padding and no index, a WAV from a pipe, and one that cannot seek."""
    options = {"bitrate_mode": "CONSTANT", "compression_level": 0.5}
    soundfile.write(tmp_path / "a.mp3", tone(300, 88_200, 44_100), 44_100, **options)
    data = (tmp_path / "a.mp3").read_bytes()
    (tmp_path / "a.mp3").write_bytes(bytes(300) + data[data.index(data[:2], 100) :])
    soundfile.write(tmp_path / "b.wav", tone(400, 16_000, 8000), 8000)
    data = (tmp_path / "b.wav").read_bytes()
    (tmp_path / "b.wav").write_bytes(data[:40] + b"\xff" * 4 + data[44:])
    soundfile.write(tmp_path / "c.wav", tone(500, 16_000, 8000), 8000, "GSM610")
    lines = [
        f"{name},{t},b" for name in ("a.mp3", "b.wav", "c.wav") for t in (",", "1,2")
    ]
    (tmp_path / "a.csv").write_text("\n".join(["audio,start,end,text", *lines]))
    rows = rows_of(tmp_path, "train: {records: a.csv}")
    assert pitches(rows) == [300, 300, 400, 400, 500, 500]
    assert list(map(len, sources(rows))) == rows.sizes[:, 0].tolist()
    assert rows.sizes[:, 0] / 16_000 == pytest.approx([2, 1] * 3, abs=0.06)


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24"])
@pytest.mark.parametrize("suffix", ["wav", "flac", "aiff", "au", "caf", "w64", "nist"])
def test_samples_are_soundfiles_to_the_bit(tmp_path, suffix, subtype, channels):
    path = str(tmp_path / f"a.{suffix}")
    wave = np.random.default_rng(0).uniform(-1.2, 1.2, (5000, channels)).clip(-1, 1)
    soundfile.write(path, wave, 16_000, subtype)
    expected = soundfile.read(path, dtype="float32", always_2d=True)[0].mean(axis=1)
    found, _ = audio.read_stretch(path, 100, 4000)
    np.testing.assert_array_equal(found, expected[100:4100], strict=True)


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])


def blank_middle(path):
    data = bytearray(path.read_bytes())
    at = len(data) * 7 // 10
    data[at : at + 60] = bytes(60)
    path.write_bytes(data)


def without_index(path):
    """An MP3 of variable bit rate needs its first frame, which states its length."""
    loud = np.random.default_rng(0).uniform(-0.5, 0.5, 4000)
    soundfile.write(path, np.concatenate([loud, tone(200, 160_000, 16_000)]), 16_000)
    data = path.read_bytes()
    path.write_bytes(data[data.index(data[:2], 100) :])


FAULTS = [
    ("wav", os.unlink, "is missing"),
    ("wav", lambda path: path.write_bytes(b""), "is damaged, or in no format"),
    ("mp3", lambda path: path.write_text("<html>"), "is damaged, or in no format"),
    ("wav", lambda path: soundfile.write(path, [], 16_000), "is empty"),
    ("wav", cut_short, "is damaged"),
    ("aiff", cut_short, "is damaged"),
    ("au", cut_short, "is damaged"),
    ("flac", cut_short, "is damaged"),
    ("ogg", cut_short, "is damaged|is empty"),
    ("mp3", cut_short, "is cut short"),
    ("flac", blank_middle, "is damaged"),
    ("mp3", without_index, "does not state its true length"),
]


@pytest.mark.parametrize(("suffix", "spoil", "message"), FAULTS)
def test_a_bad_clip_is_an_error_with_its_line_or_is_counted(
    tmp_path, suffix, spoil, message
):
    write_table(tmp_path, 12, suffix=suffix)
    path = tmp_path / f"clips3.{suffix}"
    whole = path.read_bytes()
    assert len(rows_of(tmp_path)) == 12
    spoil(path)
    with pytest.raises(ValueError, match=f"clips.tsv, line 5: .*clips3.*({message})"):
        rows_of(tmp_path)
    skipping = "train: {records: clips.tsv, bad_rows: skip}"
    rows = rows_of(tmp_path, skipping)
    assert pitches(rows) == [200 + 10 * n for n in range(12) if n != 3]
    assert drops(rows) == {"bad_rows": 1}
    path.write_bytes(whole)
    assert len(rows_of(tmp_path, skipping)) == 12


@pytest.mark.parametrize("suffix", ["flac", "ogg"])
def test_damage_deep_in_a_long_recording_is_found_before_training(tmp_path, suffix):
    with soundfile.SoundFile(path := tmp_path / f"a.{suffix}", "w", 16_000, 1) as file:
        for second in range(200):
            file.write(tone(200 + second, 16_000, 16_000))
    (tmp_path / "a.csv").write_text(f"audio,start,end,text\n{path.name},130,150,ab")
    assert len(rows_of(tmp_path, "train: {records: a.csv}")) == 1
    blank_middle(path)
    with pytest.raises(ValueError, match="a.csv, line 2: .* is damaged"):
        rows_of(tmp_path, "train: {records: a.csv}")


@ALL_TASKS
@pytest.mark.parametrize(
    ("times", "message"),
    [
        ("3,4.1", r"\(start 3, end 4.1\) passes the end of .*lasts 4 s"),
        ("3000,3500", "passes the end.*Times are in seconds"),
        ("2,2", "is empty"),
        ("-1,2", "begins before 0"),
        ("1,", "lacks a start or an end"),
        (",1", "lacks a start or an end"),
    ],
)
def test_a_bad_stretch(recording, kind, times, message):
    good = ["long.flac,3,4.004,ab", *["long.flac,,,b"] * 9]
    lines = ["audio,start,end,text", *good, f"long.flac,{times},b"]
    (recording / "a.csv").write_text("\n".join(lines))
    with pytest.raises(ValueError, match=f"a.csv, line 12: its stretch .*{message}"):
        rows_of(recording, "train: {records: a.csv}", kind)
    rows = rows_of(recording, "train: {records: a.csv, bad_rows: skip}", kind)
    assert (len(rows), drops(rows)) == (10, {"bad_rows": 1})


def test_a_wrong_folder_is_not_skipped(tmp_path):
    write_table(tmp_path / "clips", 12)
    shutil.move(tmp_path / "clips/clips.tsv", tmp_path)
    with pytest.raises(ValueError, match="12 of 12 rows are bad.*`audio_dir`"):
        rows_of(tmp_path, "train: {records: clips.tsv, bad_rows: skip}")
    assert len(rows_of(tmp_path, "train: {records: clips.tsv, audio_dir: clips}")) == 12


def test_a_clip_that_changes_under_a_run_is_an_error(tmp_path):
    write_table(tmp_path, 4)
    task = speech_task("ctc", tmp_path, TABLE)
    task.load_dataset("train")
    soundfile.write(tmp_path / "clips2.wav", tone(300, 20_000, 16_000), 16_000)
    with pytest.raises(ValueError, match="clips.tsv, line 4.*has changed since"):
        batches(task, max_tokens=30_000)


@ALL_TASKS
def test_a_warm_start_opens_no_clip(tmp_path, kind, monkeypatch):
    write_table(tmp_path, 20)
    recipe = (
        "train: {records: clips.tsv, map: [speed: [0.9, 1.1]], "
        "slice: {stop: 0.8, by: content}, filter: {unique: true}}"
    )
    rows = len(rows_of(tmp_path, recipe, kind))
    (tmp_path / "another file").touch()
    monkeypatch.setattr(audio, "_opened", None)
    epochs = iterator(speech_task(kind, tmp_path, recipe), max_tokens=30_000)
    assert len(epochs.plan.indices) == rows > 10


def test_prepare_shares_the_tables_and_leaves_training_no_clip_to_open(
    tmp_path, capsys, monkeypatch
):
    for name in "a.tsv", "b.tsv":
        write_table(tmp_path, 12, name=name)
    (tmp_path / "b3.wav").unlink()
    recipe = "train: {records: '*.tsv', bad_rows: skip, map: [noise: a0.wav]}"
    speech_task("ctc", tmp_path, recipe)
    line = f"{tmp_path} --task ext_audio_finetuning --labels ltr"
    for shard in "0/2", "1/2":
        prepare.main(
            [*line.split(), "--recipe", f"{tmp_path}/mix.yaml", "--shard", shard]
        )
    said = capsys.readouterr().out
    assert said.count("prepared 1 files") == 2 and "train is ready: 23 rows" in said
    assert "tokenised again" not in said
    monkeypatch.setattr(audio, "_opened", None)
    assert len(rows_of(tmp_path, recipe)) == 23


def test_transcripts_are_spelt_as_people_write_them(tmp_path):
    write_table(tmp_path, 1)
    texts = [
        "Don't stop,  please!",
        unicodedata.normalize("NFD", "„Schöne Grüße“"),
        "你好，iPhone。",
        "A B | C |",
    ]
    lines = [json.dumps({"audio": "clips0.wav", "text": text}) for text in texts]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    recipe = write_recipe(
        tmp_path,
        "train: {records: a.jsonl, preprocess: [strip_punctuation, upper_case]}",
    )
    vocab.main(
        f"--recipe {recipe} --dest {tmp_path} --task ext_audio_finetuning".split()
    )
    task = speech_task("ctc", tmp_path, recipe.read_text())
    words = task.target_dictionary
    assert [words.string(row["label"]) for row in task.load_dataset("train")] == [
        "D O N ' T | S T O P | P L E A S E |",
        "S C H Ö N E | G R Ü S S E |",
        "你 好 I P H O N E |",
        "A B | C |",
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="macOS opens either form")
@pytest.mark.parametrize("name", ["über.wav", "한국.wav"])
@pytest.mark.parametrize(("listed", "on_disk"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_a_name_in_another_unicode_form_is_explained(tmp_path, name, listed, on_disk):
    write_table(tmp_path, 1)
    (tmp_path / "clips0.wav").rename(tmp_path / unicodedata.normalize(on_disk, name))
    table = f"audio,text\n{name},ab\n"
    (tmp_path / "a.csv").write_text(unicodedata.normalize(listed, table), "utf-8")
    with pytest.raises(ValueError, match=f"line 2: .* paths to {on_disk}"):
        rows_of(tmp_path, "train: {records: a.csv}")
    (tmp_path / "a.csv").write_text(unicodedata.normalize(on_disk, table), "utf-8")
    assert len(rows_of(tmp_path, "train: {records: a.csv}")) == 1


def test_a_blank_cell_is_a_missing_transcript_and_an_empty_text_is_silence(tmp_path):
    write_table(tmp_path, 1)
    (tmp_path / "a.csv").write_text("audio,text\nclips0.wav,ab\nclips0.wav,\n")
    with pytest.raises(ValueError, match="line 3, column 'text': the value is missing"):
        rows_of(tmp_path, "train: {records: a.csv}")
    (tmp_path / "a.json").write_text('{"audio": "clips0.wav", "text": ""}')
    assert rows_of(tmp_path, "train: {records: a.json}")[0]["label"].tolist() == []


def test_letters_in_the_wrong_case_name_the_fix(tmp_path, capsys):
    write_table(tmp_path, 4)
    write_dictionary(tmp_path / "dict.ltr.txt", "|ABC")
    line = f"{tmp_path} --task ext_audio_finetuning --labels ltr --max-tokens 30000"
    preview.main([*line.split(), "--recipe", str(write_recipe(tmp_path, TABLE))])
    assert "Add `preprocess: [upper_case]`" in capsys.readouterr().out


@ALL_TASKS
def test_clips_are_equal_if_they_are_the_same_stretch_of_one_file(recording, kind):
    (recording / "other").mkdir()
    rows = ["0,1,ab", "1,2,ab", "0,1,ab", "0,1,b", "0,1.5,ab", "2,3,ab"]
    lines = ["audio,start,end,text", *(f"long.flac,{row}" for row in rows)]
    (recording / "a.csv").write_text("\n".join(lines))
    (recording / "other/b.csv").write_text(f"{lines[0]}\n../long.flac,2,3,ab")

    def kept(tests):
        recipe = f"train: {{records: a.csv, filter: {tests}}}\n"
        found = rows_of(recording, recipe + "valid: {records: other/b.csv}", kind)
        return [int(found.locate(row, 1)[-1]) - 2 for row in range(len(found))]

    assert kept("{not_in: valid}") == [0, 1, 2, 3, 4]
    assert kept("{unique: audio}") == [0, 1, 4, 5]
    if kind != "wav2vec":
        assert kept("{unique: true}") == [0, 1, 3, 4, 5]
        assert kept("{unique: text}") == [0, 3]


def test_a_table_and_a_manifest_of_the_same_clips_leak(tmp_path, capsys):
    write_manifest(tmp_path, write_table(tmp_path, 9)[:4])
    held_out = "\nvalid: {task: ., split: train}"
    recipe = "train: {records: clips.tsv, filter: {not_in: valid}}" + held_out
    assert drops(rows_of(tmp_path, recipe)) == {"not_in": 4}
    line = f"{tmp_path} --task ext_audio_finetuning --labels ltr --max-tokens 30000"
    preview.main(
        [*line.split(), "--recipe", str(write_recipe(tmp_path, TABLE + held_out))]
    )
    shown = capsys.readouterr().out
    assert "4 of its rows also occur in training" in shown
    assert "leaks: valid: 4 of its 4 rows" in shown


def test_where_and_slices_choose_clips_wherever_the_folder_is(tmp_path):
    table = write_table(tmp_path / "a", 30)
    lines = [f"{file},{text},s{n % 5}" for n, (file, text, _) in enumerate(table)]
    (tmp_path / "a/b.csv").write_text("\n".join(["audio,text,speaker", *lines]))
    shutil.copytree(tmp_path / "a", tmp_path / "moved")

    def kept(keys, folder="a"):
        found = rows_of(tmp_path / folder, f"train: {{records: b.csv, {keys}}}")
        return {int(hertz - 200) // 10 for hertz in pitches(found)}

    assert kept("where: {speaker: s2}") == set(range(2, 30, 5))
    some = kept("slice: {stop: 0.5, by: speaker}")
    assert 0 < len(some) == 6 * len({row % 5 for row in some}) < 30
    half = kept("slice: {stop: 0.5, by: content}")
    assert half == kept("slice: {stop: 0.5, by: content}", "moved")
    assert half == set(range(30)) - kept("slice: {start: 0.5, by: content}")
    assert 8 < len(half) < 22


@pytest.mark.parametrize("kind", ["ctc", "hubert"])
@pytest.mark.parametrize("node", ["records: a.csv", "task: ., split: train"])
def test_a_transcript_that_ctc_cannot_write_is_dropped_and_counted(
    tmp_path, kind, node
):
    soundfile.write(tmp_path / "a.wav", tone(300, 16_000, 16_000), 16_000)
    texts = ["ab" * 100, "ab" * 24, "ab" * 24 + "c", "a" * 24, "a" * 25, "ab" * 22]
    write_manifest(tmp_path, [("a.wav", text, 16_000) for text in texts])
    (tmp_path / "a.csv").write_text("\na.wav,".join(["audio,text", *texts]))

    def kept(frames=None, keys="", split="train"):
        task = speech_task(kind, tmp_path, f"{split}: {{{node}{keys}}}")
        task.ext_schema.frames = frames or task.ext_schema.frames
        rows = task.load_dataset(split)
        assert sum(drops(rows).values()) == len(texts) - len(rows)
        return rows.sizes[:, 1].tolist()

    assert kept() == [49, 50, 25, 26, 45]
    # wav2vec 2.0 has 49 frames for a second, and a letter twice takes three.
    assert kept(Frames(400, 320)) == [49, 25, 45]
    assert kept(Frames(400, 320), ", map: [speed: [1, 1.1]]") == [45]
    assert len(kept(Frames(400, 320), split="test")) == len(texts)


def test_the_frames_are_those_of_the_model(tmp_path):
    from support.corpora import config

    for layers in "[(8,10,5),(8,8,8)]", "[(4,10,5)]+[(4,3,2)]*4+[(4,2,2)]*2":
        line = f"{tmp_path} --task ext_audio_pretraining {WAV2VEC}"
        line += f" --conv-feature-layers {layers}"
        model = set_up(line).build_model(config(line).model)
        for samples in 400, 719, 720, 16_000:
            made = model.feature_extractor(torch.zeros(1, samples)).shape[-1]
            assert Frames.of_model(model).of(np.array(samples)) == made
    assert Frames.of_model(model) == (400, 320)


PYTHON = """
import torch
from fairseq.data.audio.speech_to_text_dataset import SpeechToTextDatasetItem as Item

LABEL = torch.tensor([5, 6, 4])

def waves(task, split):
    rows = [torch.sin(torch.arange(2000.0 + 9 * n)) for n in range(9)]
    return [{"source": row, "label": LABEL, "label_list": [LABEL]} for row in rows]

def items(task, split):
    return [Item(n, torch.ones(20 + n, 80), LABEL) for n in range(9)]

def halved(sample):
    return {**sample, "source": sample["source"] / 2}

def is_long(sample):
    return len(sample["source"]) > 6000
"""


@ALL_TASKS
def test_a_split_of_only_a_python_node_has_the_tasks_batches(tmp_path, kind):
    (tmp_path / "made_clips.py").write_text(PYTHON)
    function = "items" if kind == "s2t" else "waves"
    task = speech_task(kind, tmp_path, f"train: {{python: 'made_clips:{function}'}}")
    [batch] = batches(task, max_tokens=30_000, required_batch_size_multiple=1)
    inputs = batch["net_input"]
    assert len(inputs["src_tokens" if kind == "s2t" else "source"]) == 9
    assert sorted(batch["id"].tolist()) == list(range(9))


def test_python_maps_and_filters_see_the_stock_samples(tmp_path):
    table = write_table(tmp_path, 12)
    (tmp_path / "made_clips.py").write_text(PYTHON)
    keys = (
        "filter: {python: 'made_clips:is_long'}, "
        "map: [speed: 0.5, python: 'made_clips:halved', speed: 2]"
    )
    rows = rows_of(tmp_path, f"train: {{records: clips.tsv, {keys}}}")
    expected = [frames for *_, frames in table if frames > 6000]
    assert list(map(len, sources(rows))) == rows.sizes[:, 0].tolist() == expected
    assert np.median(np.abs(sources(rows)[0])) == pytest.approx(0.2 / 2**0.5, rel=0.05)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("fields: {end: a, duration: b}", "both given"),
        ("fields: {sound: audio}", "no field `sound`"),
        ("audio_dir: nowhere", "`audio_dir` is .*nowhere, which is no folder"),
        ("augment: [upper_case: 1]", "use `preprocess`"),
        ("preprocess: [uppercase]", "Did you mean `upper_case`"),
        ("map: [speed: 90]", "line 1: speeds are factors"),
        ("map: [noise: {from: clips0.wav, snr: [20, 5]}]", "line 1: `snr` is"),
        ("map: [noise: 'none/*.wav']", r"none/\*.wav does not exist"),
        ("map: [word_dropout: 0.1]", "Use a `python` map, `speed` or `noise`"),
    ],
)
def test_mistakes_in_the_recipe(tmp_path, keys, message):
    write_table(tmp_path, 2)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        rows_of(tmp_path, f"train: {{records: clips.tsv, {keys}}}")


def test_a_missing_resampler_gets_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "soxr", None)
    data = io.BytesIO()
    soundfile.write(data, tone(300, 800, 8000), 8000, format="WAV")
    with pytest.raises(ImportError, match="pip install soxr"):
        audio.Sound.read(data.getvalue(), 16_000).waveform()
