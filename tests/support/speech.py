"""Folders of real audio files, for the speech tasks."""

import numpy as np
import soundfile

from support.corpora import make_dictionary

WAV2VEC = (
    "--arch wav2vec2 --criterion wav2vec --infonce --encoder-layers 1 "
    "--encoder-embed-dim 16 --encoder-ffn-embed-dim 16 "
    "--encoder-attention-heads 2 --conv-pos 4 --conv-pos-groups 2 "
    "--conv-feature-layers '[(8,10,5),(8,8,8)]' --num-negatives 2 "
    "--mask-length 2 --max-tokens 12000"
)


def write_speech(folder, task, rows, *, rate=16_000, bands=8):
    """Write tones as WAV files, and for speech to text their spectra as well."""
    folder.mkdir()
    rng, manifest = np.random.default_rng(rows), []
    for row in range(rows):
        path, samples = folder / f"{row}.wav", int(rng.integers(1600, 4000))
        soundfile.write(path, np.sin(np.arange(samples) * rng.random()) / 2, rate)
        manifest.append(f"{path.name}\t{samples}")
        if task == "speech_to_text":
            frames = soundfile.read(path)[0][: samples // 160 * 160].reshape(-1, 160)
            np.save(
                path.with_suffix(".npy"),
                np.abs(np.fft.rfft(frames))[:, :bands].astype("f4"),
            )
            manifest[-1] = (
                f"{row}\t{path.with_suffix('.npy')}\t{len(frames)}\tw1 w{row % 9}"
            )
    header = (
        "id\taudio\tn_frames\ttgt_text" if task == "speech_to_text" else str(folder)
    )
    for split, lines in ("train", manifest), ("valid", manifest[:4]):
        (folder / f"{split}.tsv").write_text("\n".join([header, *lines, ""]))
    make_dictionary().save(str(folder / "dict.txt"))
    (folder / "config.yaml").write_text(
        "input_feat_per_channel: 8\nshuffle: true\ntransforms: {_train: "
        "[specaugment]}\n"
        "specaugment: {freq_mask_N: 1, freq_mask_F: 4}"
    )
