"""Every fairseq command works on stock tasks, through the start-up hook alone."""

import re

import pytest

from compat.stock import (
    TRAIN,
    TRANSFORMER,
    assert_resumed,
    run,
    train_and_resume,
    train_on_two_ranks,
)

pytestmark = pytest.mark.slow

LAST = "--path checkpoints/checkpoint_last.pt --cpu --num-workers 0"
TRANSLATION = f"--arch transformer {TRANSFORMER} --max-tokens 100"
BLEU = """--eval-bleu --eval-bleu-args '{"beam": 1, "max_len_b": 3}'"""


def hypotheses(output):
    return len(re.findall(r"^H-\d+\t", output, re.MULTILINE))


def test_translation_with_bleu_resumes_validates_and_decodes(stock_data, tmp_path):
    data = stock_data / "pairs"
    assert "| bleu" in train_and_resume(f"{data} {TRANSLATION} {BLEU}", cwd=tmp_path)

    validate = f"{data} {LAST} --task translation --batch-size 8"
    assert "| loss" in run("validate", validate, cwd=tmp_path)

    decode = f"{data} {LAST} --beam 2 --max-len-b 3"
    assert hypotheses(run("generate", decode, cwd=tmp_path)) == 16
    typed = f"{decode} --input {stock_data}/text.de --buffer-size 8 --batch-size 8"
    assert hypotheses(run("interactive", typed, cwd=tmp_path)) == 16


def test_batch_buckets(stock_data, tmp_path):
    arguments = f"{stock_data}/pairs {TRANSLATION} {TRAIN} --max-update 1"
    output = run("train", f"{arguments} --num-batch-buckets 2", cwd=tmp_path)
    assert "bucketing source lengths" in output


def test_language_model_broken_at_sentence_ends(stock_data, tmp_path):
    data = f"{stock_data}/mono --task language_modeling --sample-break-mode eos"
    decoder = TRANSFORMER[TRANSFORMER.index("--decoder") :]
    train_and_resume(
        f"{data} --arch transformer_lm {decoder} --batch-size 8", cwd=tmp_path
    )
    assert "Perplexity" in run("eval_lm", f"{data} {LAST} --batch-size 8", cwd=tmp_path)


def test_hydra_run_resumes_and_is_evaluated(stock_data, tmp_path):
    arguments = (
        f"task=language_modeling task.data={stock_data}/mono task.tokens_per_sample=16 "
        "model=transformer_lm model.decoder_layers=1 model.decoder_embed_dim=8 "
        "model.decoder_ffn_embed_dim=8 model.decoder_input_dim=8 "
        "model.decoder_output_dim=8 optimizer=adam dataset.batch_size=2 "
        "dataset.num_workers=0 common.cpu=true common.log_format=simple "
        f"distributed_training.distributed_world_size=1 hydra.run.dir={tmp_path}"
    )
    for updates in (1, 2):
        limit = f"optimization.max_update={updates}"
        output = run("hydra_train", f"{arguments} {limit}", cwd=tmp_path)
    assert_resumed(output)
    evaluate = f"{stock_data}/mono {LAST} --batch-size 8 --tokens-per-sample 16"
    assert "Perplexity" in run("eval_lm", evaluate, cwd=tmp_path)


def test_two_ranks_resume(stock_data, tmp_path):
    arguments = f"{stock_data}/pairs {TRANSLATION} {BLEU} {TRAIN} --batch-size 2"
    run("train", f"{arguments} --max-update 1", cwd=tmp_path)
    output = train_on_two_ranks(f"{arguments} --max-update 2", cwd=tmp_path)
    assert "training on 2 devices" in output
    assert_resumed(output)
