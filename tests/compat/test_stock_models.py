"""Tiny runs of stock model families train and resume."""

import shutil

import numpy as np
import pytest
import soundfile

from compat.stock import TRANSFORMER, run, train_and_resume

ENCODER = TRANSFORMER[: TRANSFORMER.index("--decoder")]


@pytest.mark.slow
def test_roberta_pretrains_and_fine_tunes(stock_data, tmp_path):
    model = f"--arch roberta {ENCODER} --batch-size 8"
    train_and_resume(
        f"{stock_data}/mono --task masked_lm --criterion masked_lm {model} "
        "--sample-break-mode complete --tokens-per-sample 32 --max-positions 32",
        cwd=tmp_path,
    )
    (tmp_path / "checkpoints").rename(tmp_path / "pretrained")

    shutil.copytree(stock_data / "mono", tmp_path / "data" / "input0")
    (tmp_path / "labels").write_text("0\n1\n" * 8)
    labels = "--only-source --trainpref labels --validpref labels --destdir data/label"
    run("preprocess", labels, cwd=tmp_path)
    output = train_and_resume(
        f"data --task sentence_prediction --criterion sentence_prediction {model} "
        "--num-classes 2 --max-positions 32 "
        "--finetune-from-model pretrained/checkpoint_last.pt",
        cwd=tmp_path,
    )
    assert "accuracy" in output


@pytest.mark.slow
def test_bart_denoises(stock_data, tmp_path):
    output = train_and_resume(
        f"{stock_data}/mono --task denoising --arch bart_base {TRANSFORMER} "
        "--tokens-per-sample 32 --batch-size 2 --mask 0.3 --mask-length span-poisson "
        "--poisson-lambda 3.5 --replace-length 1 --permute-sentences 1 --rotate 0",
        cwd=tmp_path,
    )
    assert "BARTModel" in output


@pytest.mark.slow
def test_speech_to_text_trains_and_decodes(stock_data, tmp_path):
    rng = np.random.default_rng(0)
    rows = ["id\taudio\tn_frames\ttgt_text"]
    for i in range(8):
        np.save(tmp_path / f"{i}.npy", rng.normal(size=(20 + i, 8)).astype("float32"))
        rows.append(f"{i}\t{tmp_path}/{i}.npy\t{20 + i}\ta b c")
    for split in ("train", "valid", "test"):
        (tmp_path / f"{split}.tsv").write_text("\n".join(rows) + "\n")
    shutil.copy(stock_data / "mono" / "dict.txt", tmp_path)
    (tmp_path / "config.yaml").write_text("input_feat_per_channel: 8\n")

    data = f"{tmp_path} --task speech_to_text --batch-size 8"
    train_and_resume(
        f"{data} --arch s2t_transformer {TRANSFORMER} --conv-channels 8", cwd=tmp_path
    )
    decode = "--path checkpoints/checkpoint_last.pt --cpu --num-workers 0 --max-len-b 3"
    assert run("generate", f"{data} {decode}", cwd=tmp_path).count("\nH-") == 8


@pytest.fixture
def recordings(tmp_path):
    rng = np.random.default_rng(0)
    rows = [str(tmp_path)]
    for i in range(8):
        soundfile.write(tmp_path / f"{i}.wav", rng.uniform(-1, 1, 800 + i), 16000)
        rows.append(f"{i}.wav\t{800 + i}")
    for split in ("train", "valid"):
        (tmp_path / f"{split}.tsv").write_text("\n".join(rows) + "\n")
        (tmp_path / f"{split}.ltr").write_text("a b |\n" * 8)
    (tmp_path / "dict.ltr.txt").write_text("a 1\nb 1\n| 1\n")
    return tmp_path


@pytest.mark.slow
def test_wav2vec2_pretrains_and_fine_tunes(recordings):
    train_and_resume(
        f"{recordings} --task audio_pretraining --criterion wav2vec --arch wav2vec2 "
        f"{ENCODER} --conv-feature-layers '[(8, 10, 5), (8, 3, 2)]' --conv-pos 4 "
        "--conv-pos-groups 2 --final-dim 8 --quantize-targets --latent-vars 4 "
        "--infonce --num-negatives 2 --mask-length 2 --no-mask-overlap --batch-size 8",
        cwd=recordings,
    )
    (recordings / "checkpoints").rename(recordings / "pretrained")
    # These checkpoints also hold a Dictionary and the pretrained model's options.
    output = train_and_resume(
        f"{recordings} --task audio_finetuning --labels ltr --criterion ctc "
        "--arch wav2vec_ctc --w2v-path pretrained/checkpoint_last.pt --batch-size 8 "
        "--disable-validation",
        cwd=recordings,
    )
    assert "Wav2VecCtc" in output
