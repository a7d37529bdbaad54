"""``ext_speech_to_text`` from audio, with no config for each folder, or torchaudio."""

import numpy as np
import pytest
import soundfile
import torch

from fairseq_ext.cli import vocab
from support.clips import WORDS, drops, sources, speech_task, tone, write_table
from support.corpora import assert_same, batches, set_up, write_recipe
from support.labelled_speech import write_dictionary
from support.speech import write_speech

pytestmark = pytest.mark.slow

MASKS = (
    "transforms: {_train: [specaugment]}\n"
    "specaugment: {freq_mask_N: 9, freq_mask_F: 6, mask_value: -99}\n"
)


def kaldi_filter_banks(waveform, rate=16_000, bins=80):
    """Kaldi's definition with its defaults and no dither, in double precision."""
    width, shift, size = rate * 25 // 1000, rate // 100, 512
    frames = np.lib.stride_tricks.sliding_window_view(waveform * 2.0**15, width)[
        ::shift
    ]
    frames = frames - frames.mean(axis=1, keepdims=True)
    frames = frames - 0.97 * np.concatenate([frames[:, :1], frames[:, :-1]], axis=1)
    power = np.abs(np.fft.rfft(frames * np.hanning(width) ** 0.85, size)) ** 2

    def mel(hertz):
        return 1127 * np.log(1 + hertz / 700)

    edges = np.linspace(mel(20), mel(rate / 2), bins + 2)[:, None]
    at, step = mel(np.arange(size // 2 + 1) * rate / size), edges[1] - edges[0]
    triangles = np.maximum(0, 1 - np.abs(at - edges[1:-1]) / step)
    return np.log(np.maximum(power @ triangles.T, np.finfo(np.float32).eps))


def write_manifest(folder, table, split="train", frames=None, rate=16_000, more=""):
    lines = ["id\taudio\tn_frames\ttgt_text" + ("\ttgt_lang" if more else "")]
    for row, (file, text, samples) in enumerate(table):
        listed = frames(samples) if frames else 1 + (samples * 1000 // rate - 25) // 10
        lines.append(f"{row}\t{file}\t{listed}\t{text}{more}")
    (folder / f"{split}.tsv").write_text("\n".join([*lines, ""]))


def chord(frames, rate):
    return sum(tone(hertz, frames, rate) for hertz in range(150, 7000, 130)) / 60


def test_features_agree_with_kaldis_definition(tmp_path):
    waveform = np.random.default_rng(0).uniform(-0.3, 0.3, 12_345)
    soundfile.write(tmp_path / "a.flac", waveform + tone(440, 12_345, 16_000), 16_000)
    (tmp_path / "a.csv").write_text("audio,text\na.flac,ab")
    rows = speech_task("s2t", tmp_path, "train: {records: a.csv}").load_dataset("train")
    expected = kaldi_filter_banks(soundfile.read(tmp_path / "a.flac")[0])
    assert rows.size(0) == (75, 2)
    assert np.abs(sources(rows)[0] - expected).max() < 1e-3


def test_folders_at_two_rates_need_no_config_and_give_like_features(tmp_path):
    for rate in 16_000, 48_000:
        (folder := tmp_path / str(rate)).mkdir()
        soundfile.write(folder / "a.wav", chord(rate, rate), rate, "FLOAT")
        write_manifest(folder, [("a.wav", "ab", rate)], rate=rate)
    recipe = "train: {corpora: {low: {task: '16000'}, high: {task: '48000'}}}"
    low, high = sources(speech_task("s2t", tmp_path, recipe).load_dataset("train"))
    assert low.shape == high.shape == (98, 80)
    assert np.abs(low - high)[2:-2, 5:75].max() < 0.05


@pytest.mark.parametrize(
    "recipe", ["train: {records: clips.tsv}", "train: {task: .}", None]
)
def test_audio_gives_stocks_batches_of_the_same_features(tmp_path, recipe):
    table = write_table(tmp_path, 30)
    write_manifest(tmp_path, table)
    config = "shuffle: true\ntransforms: {'*': [utterance_cmvn]}"
    (stock := tmp_path / "stock").mkdir()
    write_dictionary(stock / "dict.txt", WORDS)
    plain = speech_task("s2t", tmp_path, "train: {records: clips.tsv}")
    for row, features in enumerate(sources(plain.load_dataset("train"))):
        np.save(stock / f"{row}.npy", features)
    write_manifest(
        stock, [(stock / f"{n}.npy", *row[1:]) for n, row in enumerate(table)]
    )
    for folder in tmp_path, stock:
        (folder / "config.yaml").write_text(config)
    limits = {"max_tokens": 200, "required_batch_size_multiple": 1}
    expected = batches(speech_task("s2t", stock, stock=True), **limits)
    ours = speech_task("s2t", tmp_path, recipe, "--batch-order stock")
    assert len(expected) > 4
    assert_same(batches(ours, **limits), expected)


@pytest.mark.parametrize("files", ["features", "audio", "table"])
def test_the_recipes_split_decides_on_specaugment(tmp_path, files):
    folder = tmp_path / "s2t"
    if files == "features":
        write_speech(folder, "speech_to_text", 8)
    else:
        write_manifest(folder, write_table(folder, 8))
    size = "input_feat_per_channel: 8\n"
    (folder / "config.yaml").write_text(size + MASKS)
    for name in "read", "train_read":
        (folder / f"{name}.tsv").write_bytes((folder / "train.tsv").read_bytes())
    recipe = "train: {task: ., split: read}\nvalid: {task: ., split: train_read}"
    if files == "table":
        recipe = "train: {records: clips.tsv}\nvalid: {records: clips.tsv}"
    task = speech_task("s2t", folder, recipe)
    train, valid = (task.load_dataset(split) for split in ("train", "valid"))
    assert all((features == -99).any() for features in sources(train))
    assert not any((features == -99).any() for features in sources(valid))
    assert all(map(np.array_equal, sources(train), sources(train)))
    assert not all(map(np.array_equal, sources(train), sources(train, 2)))


@pytest.mark.parametrize("recipe", ["train: {task: .}", None])
@pytest.mark.parametrize("files", ["features", "audio"])
@pytest.mark.parametrize("frames", [lambda n: n, lambda n: n // 1600])
def test_a_wrong_n_frames_is_refused(tmp_path, recipe, files, frames):
    table = write_table(tmp_path, 5)
    if files == "features":
        for row, (_, text, samples) in enumerate(table):
            np.save(tmp_path / f"{row}.npy", np.ones((samples // 160, 80), np.float32))
            table[row] = f"{row}.npy", text, samples
    write_manifest(tmp_path, table, frames=frames)
    with pytest.raises(ValueError, match="train.tsv, line 2: .* but its n_frames is"):
        speech_task("s2t", tmp_path, recipe).load_dataset("train")


def test_features_that_the_first_check_missed_are_checked_as_they_are_read(tmp_path):
    write_speech(tmp_path / "a", "speech_to_text", 70)
    np.save(tmp_path / "a/1.npy", np.ones((900, 8), np.float32))
    task = speech_task("s2t", tmp_path / "a")
    task.load_dataset("train")
    with pytest.raises(ValueError, match="line 3.*900 frames, but its n_frames is"):
        batches(task, max_tokens=200)


def test_features_have_no_speed(tmp_path):
    write_speech(tmp_path / "a", "speech_to_text", 3)
    task = speech_task("s2t", tmp_path / "a", "train: {task: ., map: [speed: 0.9]}")
    with pytest.raises(ValueError, match="`speed` changes audio, but this corpus"):
        task.load_dataset("train")


def test_a_clip_shorter_than_a_frame_is_dropped_and_counted(tmp_path):
    write_table(tmp_path, 3)
    soundfile.write(tmp_path / "clips1.wav", tone(300, 420, 16_000), 16_000)
    recipe = "train: {records: clips.tsv, map: [speed: [1, 1.1]]}"
    rows = speech_task("s2t", tmp_path, recipe).load_dataset("train")
    assert (len(rows), drops(rows)) == (2, {"empty clip": 1})


def test_waveforms_and_language_tags(tmp_path):
    table = write_table(tmp_path, 4, rate=8000)
    write_manifest(tmp_path, table, frames=int, more="\tfr")
    write_dictionary(tmp_path / "dict.txt", [*WORDS, "<lang:de>", "<lang:fr>"])
    config = "use_audio_input: true\nprepend_tgt_lang_tag: true"
    (tmp_path / "config.yaml").write_text(config)
    recipe = "train: {corpora: {a: {records: clips.tsv, language: de}, b: {task: .}}}"
    task = speech_task("s2t", tmp_path, recipe)
    rows = task.load_dataset("train")
    assert rows.sizes[:, 0].tolist() == [2 * frames for *_, frames in table] * 2
    assert torch.equal(rows[0].source, rows[4].source)
    texts = [task.target_dictionary.string(rows[row].target) for row in (1, 5)]
    assert texts == [f"<lang:{tag}> {table[1][1]}" for tag in ("de", "fr")]


def test_vocab_makes_the_pieces_for_tables_and_manifests(tmp_path):
    table = write_table(tmp_path / "a", 30)
    write_manifest(tmp_path / "a", [(file, "Xylo " + t, n) for file, t, n in table])
    recipe = write_recipe(
        tmp_path,
        "tokenizer: spm.model\n"
        "train: {corpora: {a: {records: a/clips.tsv}, b: {task: a}}}",
    )
    flags = f"--task ext_speech_to_text --recipe {recipe}"
    vocab.main(f"{flags} --dest {tmp_path}/data --sentencepiece 14".split())
    task = set_up(f"{tmp_path}/data {flags}")
    rows, words = task.load_dataset("train"), task.target_dictionary
    texts = [words.string(row.target, "sentencepiece") for row in rows]
    assert texts == [f"{word}{t}" for word in ("", "Xylo ") for _, t, _ in table]
    assert [len(row.target) for row in rows] == rows.sizes[:, 1].tolist()
    assert len(set_up(f"{tmp_path}/data --task speech_to_text").tgt_dict) == len(words)


def test_a_list_of_splits_and_typed_paths_need_no_torchaudio(tmp_path):
    table = write_table(tmp_path, 4, rate=8000, suffix="mp3")
    table = [(tmp_path / file, *rest) for file, *rest in table]
    for split in "train_a", "train_b":
        write_manifest(tmp_path, table, split, rate=8000)
    task = speech_task("s2t", tmp_path)
    found = sources(task.load_dataset("train_a,train_b"))
    assert len(found) == 8
    paths, lengths = task.get_interactive_tokens_and_lengths([str(table[2][0])], str)
    [item] = task.build_dataset_for_inference(paths, lengths)
    assert lengths == [len(found[2])] and np.array_equal(item.source, found[2])


def test_a_folders_own_rate_is_overruled_for_audio_and_refused_for_features(tmp_path):
    table = write_table(tmp_path / "a", 2, rate=8000)
    write_manifest(tmp_path / "a", table, rate=8000)
    (tmp_path / "a/config.yaml").write_text("sample_rate: 8000")
    recipe = "train: {corpora: {a: {task: a}, b: {records: a/clips.tsv}}}"
    found = sources(speech_task("s2t", tmp_path, recipe).load_dataset("train"))
    assert np.array_equal(found[0], found[2])
    write_manifest(tmp_path / "a", [("0.npy", *table[0][1:])], rate=8000)
    with pytest.raises(ValueError, match="features are of audio at 8000 Hz"):
        speech_task("s2t", tmp_path, recipe).load_dataset("train")


def test_speakers_of_a_manifest(tmp_path):
    table = write_table(tmp_path, 3)
    write_manifest(tmp_path, table, more="\tbo")
    manifest = tmp_path / "train.tsv"
    manifest.write_text(manifest.read_text().replace("tgt_lang", "speaker"))
    (tmp_path / "config.yaml").write_text("speaker_set_filename: speakers.txt")
    (tmp_path / "speakers.txt").write_text("al\nbo\n")
    [batch] = batches(speech_task("s2t", tmp_path), max_tokens=900)
    assert batch["speaker"].tolist() == [[1]] * 3
    (tmp_path / "speakers.txt").write_text("al\n")
    with pytest.raises(ValueError, match="lacks the speaker 'bo'"):
        speech_task("s2t", tmp_path).load_dataset("train")
