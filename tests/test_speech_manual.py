"""The commands of docs/speech.md, with fairseq's own config files on tiny models."""

import json
import re
import shutil
import subprocess
import sys
from argparse import Namespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import torch
import yaml
from fairseq import checkpoint_utils

from support.clips import tone
from support.commands import PLUGIN, ROOT, run
from support.corpora import set_up
from support.labelled_speech import (
    LABEL_RATE,
    examples,
    write_dictionary,
    write_folder,
)
from support.tracing import traced

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs/speech.md").read_text()
SECTIONS = dict(re.findall(r"^## ([^\n]*)\n(.*?)(?=^## |\Z)", PAGE, re.M | re.S))
WALK, ON_RELEASED = "From Common Voice to a WER", "A model that already writes letters"
SENTENCES = ["Don't stop, please!", "«Good day», she said.", '"Café or tea?', "No."]
BRIEFLY = (
    "common.fp16=false common.cpu=true distributed_training.distributed_world_size=1 "
    "distributed_training.distributed_port=-1 dataset.num_workers=0 "
    "dataset.max_tokens=16000 optimization.update_freq=[1] optimization.max_update=2 "
    "common.tensorboard_logdir=null"
)
TINY = {
    "encoder_layers": 1,
    "encoder_embed_dim": 16,
    "encoder_ffn_embed_dim": 16,
    "encoder_attention_heads": 2,
    "conv_pos": 4,
    "conv_pos_groups": 2,
    "conv_feature_layers": '"[(8,10,5),(8,8,8)]"',
    "mask_length": 2,
    "final_dim": 8,
}
SMALL_MASKS = {"mask_channel_length": 2, "mask_length": 2}
PLAIN_FAIRSEQ = """
import sys
from fairseq import checkpoint_utils
for path in sys.argv[1:]:
    _, _, task = checkpoint_utils.load_model_ensemble_and_task([path])
    print("loaded", type(task).__name__, *task.target_dictionary.symbols[4:])
assert "fairseq_ext" not in sys.modules
"""


def commands(folder, title=WALK):
    blocks = re.findall(r"^```sh\n(.*?)^```", SECTIONS[title], re.M | re.S)
    text = "".join(blocks).replace("\\\n", " ").replace("$PWD", str(folder))
    return text.replace('"$(fairseq-ext path)"', str(PLUGIN)).splitlines()


def scaled_down(command, model, more=""):
    """Let a hydra command run for a moment on a CPU, with these model settings."""
    config = re.search(r"--config-dir \S*examples/(\S+) +--config-name (\S+)", command)
    if config is None:
        return command
    text = (examples() / config[1] / f"{config[2]}.yaml").read_text()
    there = yaml.safe_load(text)["model"]
    sizes = " ".join(f"'{'+' * (k not in there)}model.{k}={model[k]}'" for k in model)
    return command.replace("--config-dir", f"{BRIEFLY} {sizes} {more} --config-dir")


def hydra(overrides, folder, name, model):
    config = f"--config-dir fairseq/examples/{folder} --config-name {name}"
    return scaled_down(f"fairseq-hydra-train {overrides} {config}", model)


def write_published(folder):
    """Write corpora as Common Voice, NeMo and Hugging Face lay them out."""
    for name in "cv/clips", "talks", "noises", "hub":
        (folder / name).mkdir(parents=True)
    soundfile.write(folder / "noises/hum.wav", tone(50, 9000, 44_100), 44_100)
    for split, rows in ("train", 12), ("dev", 3), ("test", 4):
        voice = ["client_id\tpath\tsentence\tup_votes\tdown_votes\tage"]
        talks, talk = [], f"{split}.flac"
        soundfile.write(folder / "talks" / talk, tone(300, 8000 * rows, 8000), 8000)
        for row in range(rows):
            name, text = f"common_voice_{split}_{row}.mp3", SENTENCES[row % 4]
            clip = tone(200 + 30 * row, 15_000 + 700 * row, 48_000)
            soundfile.write(folder / "cv/clips" / name, clip, 48_000)
            voice.append(f"c{row}\t{name}\t{text}\t2\t{2 * (row == 7)}\t")
            times = {"offset": row, "duration": 0.3 + row / 50}
            talks.append(json.dumps({"audio_filepath": talk, **times, "text": "a day"}))
        (folder / f"cv/{split}.tsv").write_text("\n".join([*voice, ""]), "utf-8")
        (folder / f"talks/{split}.json").write_text("\n".join([*talks, ""]))
    clips = sorted((folder / "cv/clips").glob("*dev*"))
    audio = [{"bytes": clip.read_bytes(), "path": clip.name} for clip in clips]
    table = pa.table({"audio": audio, "transcription": SENTENCES[:3]})
    pq.write_table(table, folder / "hub/train-00000-of-00001.parquet")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The files that the page names. The stock task trains the "downloaded" model."""
    folder = tmp_path_factory.mktemp("project")
    write_published(folder)
    for name, letters in ("read", "ABC"), ("calls", "ABÉ"):
        clips = folder / "manifests" / name
        write_folder(clips, 12, letters=letters)
        (folder / "units" / name).mkdir(parents=True)
        for path in clips.glob("*.km"):
            path.rename(folder / "units" / name / path.name)
        for path in clips.glob("dict*"):
            path.unlink()
    for text, name in re.findall(r"^```yaml\n(# (\S+)\n.*?)^```", PAGE, re.M | re.S):
        (folder / name).write_text(text)
    (folder / "fairseq").mkdir()
    (folder / "fairseq/examples").symlink_to(examples())
    run(
        hydra(
            f"task.data={folder}/manifests/read task.min_sample_size=0 "
            f"checkpoint.save_dir={folder}/pretrained "
            "dataset.required_batch_size_multiple=1",
            "wav2vec/config/pretraining",
            "wav2vec2_base_librispeech",
            {**TINY, "num_negatives": 2},
        ),
        cwd=folder,
    )
    (folder / "pretrained/checkpoint_last.pt").rename(folder / "wav2vec_small.pt")
    return folder


@pytest.fixture(scope="module")
def fine_tuned(project):
    """What each command of the first section printed."""
    return [
        run(scaled_down(command, SMALL_MASKS), cwd=project)
        for command in commands(project)
    ]


@pytest.fixture(scope="module")
def hubert_pretrained(project):
    """The log of pretraining as the page does, with the losses by corpus."""
    vocab, pretrain = commands(project, "HuBERT")
    run(vocab, cwd=project)
    pretrain = pretrain.replace("label_rate=100", f"label_rate={LABEL_RATE}")
    more = "task.min_sample_size=0 +task.corpus_metrics=true"
    more += " +task.one_corpus_batches=true"
    return run(scaled_down(pretrain, TINY, more), cwd=project)


@pytest.fixture(scope="module")
def hubert(project, fine_tuned, hubert_pretrained):
    """The log of fine-tuning that model, with the labels of its pretraining gone."""
    shutil.rmtree(project / "units")
    overrides = (
        f"common.user_dir={PLUGIN} task._name=ext_hubert_pretraining "
        "+task.recipe=speech.yaml +task.corpus_metrics=true "
        f"task.data={project}/letters "
        f"task.label_dir={project}/letters hydra.run.dir=hubert_ctc "
        f"model.w2v_path={project}/hubert/checkpoints/checkpoint_last.pt "
        "model.freeze_finetune_updates=0"
    )
    return run(
        hydra(overrides, "hubert/config/finetune", "base_10h", SMALL_MASKS), cwd=project
    )


def test_from_common_voice_to_a_wer_for_each_corpus(project, fine_tuned):
    _, preview, training, scoring = fine_tuned
    assert re.search(r"hours +passes +unknown", preview)
    assert "where: 1 row" in preview and re.search(r"noise: [1-9]\d\.\d%", preview)
    assert "D O N ' T | S T O P | P L E A S E |" in preview
    assert '"valid_wer/voice"' in training and '"valid_wer/talks"' in training
    # The test split has 11 and 8 words.
    whole, voice, talks = (
        float(re.search(rf"\| wer{name} ([\d.]+)", scoring)[1])
        for name in ("", "/voice", "/talks")
    )
    assert whole == pytest.approx((11 * voice + 8 * talks) / 19, abs=0.01)


def test_the_stock_task_scores_the_same_clips_alike(project, fine_tuned, tmp_path):
    line = f"{project}/letters --task ext_audio_finetuning --labels ltr"
    task = set_up(f"{line} --recipe {project}/speech.yaml")
    clips, letters = [str(tmp_path)], []
    for row in task.load_dataset("test"):
        soundfile.write(tmp_path / f"{row['id']}.wav", row["source"], 16_000, "FLOAT")
        clips.append(f"{row['id']}.wav\t{len(row['source'])}")
        letters.append(task.target_dictionary.string(row["label"]))
    (tmp_path / "test.tsv").write_text("\n".join([*clips, ""]))
    (tmp_path / "test.ltr").write_text("\n".join([*letters, ""]), "utf-8")
    stock = run(
        f"fairseq-validate {tmp_path} --task audio_finetuning --valid-subset test "
        "--path model/checkpoint_best.pt --max-tokens 3200000",
        cwd=project,
    )
    ours, theirs = (
        re.search(r"\| loss .* \| wer [\d.]+", log)[0] for log in (fine_tuned[3], stock)
    )
    assert ours == theirs


def test_the_preview_of_pretraining_reads_parquet(project):
    [preview] = commands(project, "Tables of clips")
    shown = run(preview, cwd=project)
    assert re.search(r"3 rows .*hours +passes +dropped", shown, re.S)


def test_speech_to_text_goes_from_a_table_to_words(project):
    vocab, train, generate = commands(project, "Speech to text")
    run(vocab.replace("1000", "32"), cwd=project)
    with open(project / "pieces/config.yaml", "a") as config:
        config.write(
            re.search(r"```text\n(.*?)```", SECTIONS["Speech to text"], re.S)[1]
        )
    tiny = "--encoder-layers 1 --decoder-layers 1 --conv-channels 16 --max-update 1"
    run(f"{train} {tiny} --num-workers 0", cwd=project)
    output = run(f"{generate} --max-len-b 3", cwd=project)
    assert "T-0\tDon't stop, please!\n" in output
    assert re.search(r"WER: \d+", output)


def test_huberts_losses_by_corpus_add_up(hubert_pretrained):
    stats = json.loads(re.findall(r'{.*"train_loss".*}', hubert_pretrained)[-1])
    shares = {name: float(stats[f"train_share/{name}"]) for name in ("read", "calls")}
    parts = (n * float(stats[f"train_nll_loss/{c}"]) for c, n in shares.items() if n)
    assert sum(parts) == pytest.approx(float(stats["train_loss"]), abs=5e-3)


def test_huberts_updates_are_traced_to_their_units(project, hubert_pretrained):
    found = traced(project / "hubert/checkpoints", 1)
    assert found
    for row in found:
        units = (project / "units" / row["corpus"] / "train.km").read_text()
        assert row["text"]["label"] == units.splitlines()[row["line"] - 2]


def test_hubert_is_scored_on_each_corpus(hubert):
    assert '"valid_wer/voice"' in hubert and '"valid_wer/talks"' in hubert


def test_the_fine_tuned_models_load_in_plain_fairseq(project, hubert, tmp_path):
    models = ["model/checkpoint_best.pt", "hubert_ctc/checkpoints/checkpoint_last.pt"]
    (project / "letters").rename(tmp_path / "letters")
    try:
        loading = [sys.executable, "-c", PLAIN_FAIRSEQ, *(project / m for m in models)]
        output = subprocess.check_output(loading, cwd=tmp_path, text=True)
    finally:
        (tmp_path / "letters").rename(project / "letters")
    letters = " ".join((project / "letters/dict.ltr.txt").read_text().split()[::2])
    assert re.findall("^loaded (.*)", output, re.M) == [
        f"AudioFinetuningTask {letters}",
        f"HubertPretrainingTask {letters}",
    ]


def test_a_model_that_writes_letters_is_held_to_them(project, fine_tuned, tmp_path):
    letters = (project / "letters/dict.ltr.txt").read_text().split()[::2]
    command = scaled_down(
        commands(project)[2]
        .replace(f"{project}/letters", str(tmp_path))
        .replace(f"{project}/model", f"{tmp_path}/model"),
        SMALL_MASKS,
        f"checkpoint.finetune_from_model={project}/model/checkpoint_last.pt",
    )
    write_dictionary(tmp_path / "dict.ltr.txt", letters[::-1])
    output = run(command, cwd=project, fails=True)
    assert "dict.ltr.txt, line 1: the checkpoint was trained with" in output
    write_dictionary(tmp_path / "dict.ltr.txt", [*letters, "Z"])
    run(command, cwd=project)
    state = checkpoint_utils.load_checkpoint_to_cpu(
        f"{tmp_path}/model/checkpoint_last.pt"
    )
    assert len(state["model"]["w2v_encoder.proj.bias"]) == 4 + len(letters) + 1


def flat_args(cfg, **names):
    """Return a run's settings as fairseq saved them in 2020: one namespace."""
    groups = ("common", "dataset", "optimization", "task", "criterion", "model")
    settings = {
        key: value
        for group in groups
        for key, value in cfg[group].items()
        if key not in ("_name", "tpu") and not isinstance(value, dict)
    }
    return Namespace(**settings | names)


@pytest.fixture(scope="module")
def released(project, fine_tuned):
    """The fine-tuned model as those files have it, with the task that CTC then had."""
    state = torch.load(project / "model/checkpoint_best.pt", weights_only=False)
    cfg, gone = state.pop("cfg"), {"data": "/gone", "user_dir": None}
    common = {"task": "audio_pretraining", **gone}
    earlier = {**cfg["model"]["w2v_args"], "criterion": {}}
    state["args"] = flat_args(
        cfg,
        arch="wav2vec_ctc",
        criterion="ctc",
        valid_subset="dev_other",
        w2v_path="/gone/wav2vec_small.pt",
        w2v_args=flat_args(earlier, arch="wav2vec2", criterion="wav2vec", **common),
        **common,
    )
    del state["task_state"], state["extra_state"]["train_iterator"]["fairseq_ext"]
    (project / "released").mkdir()
    torch.save(state, project / "released/wav2vec_small_960h.pt")
    shutil.copy(project / "letters/dict.ltr.txt", project / "released")
    return state["model"]


def test_a_released_model_gives_a_baseline(project, fine_tuned, released):
    baseline = run(commands(project, ON_RELEASED)[0], cwd=project)
    ours, before = (
        re.search(r"\| loss .* \| wer [\d.]+", log)[0]
        for log in (baseline, fine_tuned[3])
    )
    assert ours == before


def test_a_released_model_scores_each_clip(project, released):
    flags = "--recipe speech.yaml --corpus test/voice --force --dest scores.tsv --path"
    scores = []
    for model in "released/wav2vec_small_960h.pt", "model/checkpoint_best.pt":
        run(f"fairseq-ext score released {flags} {model}", cwd=project)
        scores.append((project / "scores.tsv").read_text().split())
    assert scores[0] == scores[1] and len(scores[0]) == 1 + 4


def test_a_released_model_goes_on_with_its_output_layer(project, released):
    command = commands(project, ON_RELEASED)[1]
    run(scaled_down(command, SMALL_MASKS, "optimization.lr=[1e-9]"), cwd=project)
    state = torch.load(project / "continued/checkpoint_last.pt", weights_only=False)
    name = "w2v_encoder.proj.weight"
    assert torch.allclose(state["model"][name], released[name], atol=1e-7)
    assert len(state["task_state"]["target_dictionary"]) == len(released[name])
