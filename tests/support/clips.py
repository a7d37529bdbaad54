"""Tables of clips in any format, and the speech tasks that read them."""

import numpy as np
import soundfile

from support.corpora import set_up, write_recipe
from support.labelled_speech import CTC, hubert_task, write_dictionary

WORDS = ["ab", "cab", "b", "ba", "ca"]
KINDS = ["wav2vec", "ctc", "hubert", "s2t"]
HUBERT_CTC = {"fine_tuning": True, "single_target": True, "pad_audio": True}


def tone(hertz, frames, rate, channels=1):
    wave = 0.4 * np.sin(2 * np.pi * hertz * np.arange(frames) / rate)
    return wave if channels == 1 else np.stack([wave] * channels, axis=1)


def pitch(waveform, rate=16_000):
    """Return the loudest frequency, to a fraction of a hertz."""
    size = 1 << 18
    spectrum = np.abs(np.fft.rfft(waveform * np.hanning(len(waveform)), size))
    return spectrum.argmax() * rate / size


def write_table(folder, rows, *, rate=16_000, suffix="wav", name="clips.tsv", seed=0):
    """Write a table whose clip n is a tone of 200 + 10 n hertz. Return its rows."""
    folder.mkdir(exist_ok=True, parents=True)
    rng, table = np.random.default_rng([rows, seed]), []
    for row in range(rows):
        frames = int(rng.uniform(0.2, 0.6) * rate)
        file = f"{name.partition('.')[0]}{row}.{suffix}"
        soundfile.write(folder / file, tone(200 + 10 * row, frames, rate), rate)
        table.append((file, " ".join(rng.choice(WORDS, 1 + row % 2)), frames))
    lines = ["audio\ttext", *(f"{file}\t{text}" for file, text, _ in table), ""]
    (folder / name).write_text("\n".join(lines))
    return table


def speech_task(kind, folder, recipe=None, flags="", *, stock=False, **options):
    """Set up a task whose data folder is ``folder``. ``options`` are HuBERT's."""
    if not (folder / "dict.ltr.txt").exists():
        write_dictionary(folder / "dict.ltr.txt", "|abc")
    if not (folder / "dict.txt").exists():
        write_dictionary(folder / "dict.txt", WORDS)
    prefix = "" if stock else "ext_"
    if recipe:
        options["recipe"] = str(write_recipe(folder, recipe))
        flags += f" --recipe {options['recipe']}"
    if kind == "hubert":
        options |= {**HUBERT_CTC, "labels": ["ltr"], "label_rate": -1.0}
        return hubert_task(f"{prefix}hubert_pretraining", folder, **options)
    name = {
        "wav2vec": "audio_pretraining --arch wav2vec2",
        "ctc": f"audio_finetuning {CTC}",
        "s2t": "speech_to_text",
    }[kind]
    return set_up(f"{folder} --task {prefix}{name} {flags}")


def sources(dataset, epoch=1):
    """Return each row's waveform or features."""
    samples = dataset.fetch(np.arange(len(dataset)), epoch)
    return [(s["source"] if isinstance(s, dict) else s.source).numpy() for s in samples]


def drops(dataset):
    found = {}
    for drop in dataset.drops(1):
        found[drop.reason] = found.get(drop.reason, 0) + drop.rows
    return found
