"""``speed`` and ``noise``: exact lengths, the right sound, and the same on a replay."""

import itertools
from collections import Counter

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fairseq_ext as fx
from support.clips import pitch, sources, speech_task, tone, write_table
from support.corpora import assert_same, batches, iterator, write_recipe
from support.labelled_speech import hubert_task, write_folder

pytestmark = pytest.mark.slow

RATES = [8000, 11_025, 16_000, 22_050, 44_100, 48_000]
RECORDINGS = st.tuples(
    st.sampled_from(["wav", "flac", "ogg", "mp3", "aiff"]),
    st.sampled_from(RATES),
    st.integers(1, 2),
)
SPEEDS = st.lists(
    st.sampled_from([0.5, 0.9, 0.95, 1, 1.1, 1.37]), min_size=1, max_size=3
)


@settings(max_examples=20)
@given(
    st.tuples(RECORDINGS, RECORDINGS),
    st.tuples(SPEEDS, SPEEDS),
    st.sampled_from(["ctc", "s2t"]),
    st.integers(10, 90),
    st.integers(0, 999),
)
def test_planned_lengths_are_exact_and_shares_go_by_hours(
    tmp_path_factory, recordings, speeds, kind, share, seed
):
    folder, rng = tmp_path_factory.mktemp("clips"), np.random.default_rng(seed)
    corpora = []
    for name, (suffix, rate, channels), factors, weight in zip(
        "ab", recordings, speeds, (share, 100 - share), strict=True
    ):
        file = f"{name}.{suffix}"
        soundfile.write(folder / file, tone(440, rate + 17, rate, channels), rate)
        times = rng.uniform([0, 0.06], [0.8, 0.2], (150, 2))
        lines = [f"{file},{start:.5f},{duration:.5f},b" for start, duration in times]
        table = ["audio,start,duration,text", f"{file},,,b", *lines]
        (folder / f"{name}.csv").write_text("\n".join(table))
        keys = f"records: {name}.csv, weight: {weight}, map: [speed: {factors}]"
        corpora.append(f"{name}: {{{keys}}}")
    recipe = f"train: {{weight_by: tokens, corpora: {{{', '.join(corpora)}}}}}"
    rows, epoch = speech_task(kind, folder, recipe).load_dataset("train"), 1 + seed % 3
    indices = np.arange(len(rows))
    planned = next(iter(rows.lengths(indices, epoch).values()))
    assert list(map(len, sources(rows, epoch))) == planned.tolist()
    found = planned[rows.corpus_of(indices, epoch) == 0].sum() / planned.sum()
    assert found == pytest.approx(share / 100, abs=0.005)


@pytest.mark.parametrize("rate", RATES)
@pytest.mark.parametrize("speed", [0.9, 1, 1.1])
def test_a_tone_keeps_its_pitch_but_for_its_speed(tmp_path, rate, speed):
    soundfile.write(tmp_path / "a.flac", tone(1000, rate, rate, 2), rate)
    (tmp_path / "a.csv").write_text("audio,text\na.flac,b")
    recipe = f"train: {{records: a.csv, map: [speed: {speed}]}}"
    [waveform] = sources(speech_task("ctc", tmp_path, recipe).load_dataset("train"))
    assert len(waveform) == round(16_000 / speed)
    assert pitch(waveform) == pytest.approx(1000 * speed, abs=0.2)
    assert waveform[500:-500].std() == pytest.approx(0.4 / 2**0.5, rel=0.01)


def test_what_is_too_high_for_the_new_rate_is_removed(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(11_000, 48_000, 48_000), 48_000)
    (tmp_path / "a.csv").write_text("audio,text\na.wav,b")
    rows = speech_task("ctc", tmp_path, "train: {records: a.csv}").load_dataset("train")
    assert sources(rows)[0][500:-500].std() < 1e-3


@pytest.fixture
def noises(tmp_path):
    """A short recording, a long one at another rate, and one that is mostly silent."""
    rng, folder = np.random.default_rng(0), tmp_path / "noises"
    folder.mkdir()
    soundfile.write(folder / "short.wav", rng.uniform(-0.01, 0.01, 700), 16_000)
    soundfile.write(folder / "long.wav", rng.uniform(-1, 1, (90_000, 2)), 44_100)
    bang = np.concatenate([np.zeros(50_000), rng.uniform(-1, 1, 50)])
    soundfile.write(folder / "bang.wav", bang, 16_000)
    return folder


def ratios(clean, noisy):
    """Return the ratio in dB of each clip that has noise."""
    pairs = zip(itertools.cycle(clean), noisy)
    powers = [(np.square(a).sum(), np.square(b - a).sum()) for a, b in pairs]
    return [10 * np.log10(clip / noise) for clip, noise in powers if noise]


@pytest.mark.parametrize("snr", ["10", "-5", "[5, 20]"])
def test_noise_has_its_ratio_and_its_share(tmp_path, noises, snr):
    write_table(tmp_path, 20, rate=22_050)
    node = "train: {records: clips.tsv, ratio: 20, map: [speed: 0.9%s]}"
    noise = f", noise: {{from: 'noises/*.wav', p: 0.3, snr: {snr}}}"
    clean, noisy = (
        sources(speech_task("ctc", tmp_path, node % more).load_dataset("train"))
        for more in ("", noise)
    )
    found = ratios(clean, noisy)
    assert len(found) / len(noisy) == pytest.approx(0.3, abs=0.06)
    if snr == "[5, 20]":
        assert 5 <= min(found) < 6 and 19 < max(found) <= 20
    else:
        assert found == pytest.approx([int(snr)] * len(found), abs=0.01)


def test_clips_are_normalised_after_their_noise(tmp_path, noises):
    write_table(tmp_path, 3)
    recipe = (
        "train: {records: clips.tsv, map: [noise: {from: noises/long.wav, snr: 0}]}"
    )
    rows = speech_task("ctc", tmp_path, recipe, "--normalize").load_dataset("train")
    assert [w.std() for w in sources(rows)] == pytest.approx([1, 1, 1], abs=1e-3)


@pytest.mark.parametrize("node", ["records: clips.tsv", "task: a"])
def test_each_use_is_new_and_a_resume_replays_it(tmp_path, noises, node):
    write_table(tmp_path, 12)
    write_folder(tmp_path / "a", 12, letters="abc")
    maps = "[speed: [0.9, 1, 1.1], noise: 'noises/*.wav']"
    recipe = f"train: {{{node}, ratio: 2, map: {maps}}}"

    def start(state=None):
        epochs = iterator(speech_task("ctc", tmp_path, recipe), max_tokens=20_000)
        if state:
            epochs.load_state_dict(state)
        return epochs

    first = start()
    batches_of = first.next_epoch_itr()
    next(batches_of)
    state = first.state_dict()
    assert_same(list(start(state).next_epoch_itr()), list(batches_of))
    uses = [w for epoch in (1, 2) for w in sources(first.dataset, epoch)]
    assert len({waveform.tobytes() for waveform in uses}) == 48
    assert len(set(map(len, uses[::12]))) > 1
    soundfile.write(noises / "short.wav", tone(300, 700, 16_000), 16_000)
    with pytest.raises(ValueError, match="the data of train"):
        start(state)


def test_labels_by_frame_take_noise_but_no_speed(tmp_path, noises):
    write_folder(tmp_path / "a", 6)

    def task(step):
        recipe = write_recipe(tmp_path, f"train: {{task: a, map: [{step}]}}")
        return hubert_task("ext_hubert_pretraining", tmp_path / "a", recipe=str(recipe))

    assert batches(task("noise: noises/long.wav"), max_tokens=9000)[0]["target_list"]
    with pytest.raises(ValueError, match="`speed` would move .* go by frame"):
        task("speed: 0.9").load_dataset("train")


def test_a_silent_recording_is_refused(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros(99), 16_000)
    with pytest.raises(ValueError, match="a.wav has no sound"):
        fx.transforms.Noise(tmp_path / "a.wav")


def test_text_has_no_speed(task_for):
    with pytest.raises(ValueError, match="`speed` is for the speech tasks"):
        task_for("train: {binarized: a, map: [speed: 0.9]}").load_dataset("train")


@pytest.mark.parametrize("wrap", [lambda row: row, lambda row: {"source": row, "n": 1}])
def test_the_transforms_take_tensors(noises, wrap):
    clips = [torch.tensor(tone(500, 4000 + n, 16_000)).float() for n in range(90)]
    stored = [clip.clone() for clip in clips]
    rows = fx.MappedDataset(list(map(wrap, clips)), fx.transforms.Speed([0.8, 1.25]))

    def waveforms(dataset):
        return [(s["source"] if isinstance(s, dict) else s).numpy() for s in dataset]

    sped = waveforms(rows)
    assert list(map(len, sped)) == rows.sizes.tolist()
    counts = Counter(round(pitch(waveform)) for waveform in sped)
    assert counts.keys() == {400, 625} and min(counts.values()) > 30
    noisy = rows.map(fx.transforms.Noise(noises / "*.wav", snr=12))
    assert ratios(sped, waveforms(noisy)) == pytest.approx([12] * 90, abs=0.01)
    assert all(map(torch.equal, clips, stored))
    fx.testing.check_dataset(noisy)
