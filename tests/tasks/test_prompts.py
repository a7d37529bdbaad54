"""``prompt`` and ``response``: only the tokens of the response count."""

import json
import math
import re

import pytest
import torch
from fairseq.data import Dictionary
from fairseq_cli.eval_lm import eval_lm
from hypothesis import given, settings
from hypothesis import strategies as st

from fairseq_ext.cli import preview, vocab
from fairseq_ext.testing import check_dataset
from support.commands import OPTIMIZER, PLUGIN, run
from support.corpora import batches
from support.language_models import LM, spelled, untrained, validated
from support.raw import RawFolder

pytestmark = pytest.mark.slow

FIELDS = "fields: {prompt: messages.0.content, response: messages.1.content}"
CHAT = f"records: chat.jsonl, {FIELDS}"
WORDS = [f"w{number}" for number in range(60)]
PAIRS = [("w1 w2 w3", "w4 w5"), ("w6", "w7 w8 w9"), ("", "w10"), ("w11\nw12", "")]


def jsonl(pairs):
    rows = ({"messages": [{"content": text} for text in pair]} for pair in pairs)
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture
def raw(tmp_path):
    files = {"chat.jsonl": jsonl(PAIRS).encode(), "wiki": "w20 w21 w22 w23\n" * 30}
    return RawFolder(tmp_path).write(files, " ".join([*WORDS, "<sep>"]))


@torch.no_grad()
def bits_by_hand(task, model, pairs, start=("</s>",)):
    """Return the mean loss of each response token, given all that comes before it."""
    losses = []
    for prompt, response in pairs:
        before = [*start, *prompt.split()]
        for word in [*response.split(), "</s>"]:
            ids = torch.tensor([[task.dictionary.index(w) for w in before]])
            scores = model(ids)[0][0, -1].log_softmax(-1)
            losses.append(-scores[task.dictionary.index(word)].item())
            before.append(word)
    return sum(losses) / len(losses) / math.log(2)


@pytest.mark.parametrize("mode", ["none", "complete_doc"])
def test_a_record_is_one_row_whose_target_is_padding_over_the_prompt(raw, mode):
    task = raw.task(f"train: {{{CHAT}}}", f"{LM} --sample-break-mode {mode}")
    assert spelled(task) == [
        ("</s> w1 w2 w3 w4 w5", "<pad> <pad> <pad> w4 w5 </s>"),
        ("</s> w6 w7 w8 w9", "<pad> w7 w8 w9 </s>"),
        ("</s> w10", "w10 </s>"),
        ("</s> w11 w12", "<pad> <pad> </s>"),
    ]
    assert sum(batch["ntokens"] for batch in batches(task)) == 10
    check_dataset(task.dataset("train"))


TEXT = st.lists(st.sampled_from(WORDS), max_size=16).map(" ".join)


@settings(max_examples=15)
@given(st.lists(st.tuples(TEXT, TEXT), max_size=20))
def test_every_row_that_fits_is_trained_once_within_the_budget(raw, pairs):
    pairs = [("w1", "w2"), *pairs]
    (raw.path / "chat.jsonl").write_text(jsonl(pairs))
    task = raw.task(f"train: {{{CHAT}}}", LM)
    found = []
    for batch in batches(task, max_tokens=50):
        assert batch["target"].numel() <= 50
        for target in batch["target"]:
            found.append(
                task.dictionary.string(target[target != task.dictionary.pad()])
            )
    fitting = [r for p, r in pairs if len(f"{p} {r}".split()) < 24]
    assert sorted(found) == sorted(fitting)


@pytest.mark.parametrize("flags", ["", "--add-bos-token"])
def test_the_loss_and_eval_lm_are_those_of_the_responses(raw, flags):
    task, model, criterion = untrained(raw, f"valid: {{{CHAT}}}", flags)
    expected = bits_by_hand(task, model, PAIRS, ("<s>",) * bool(flags) + ("</s>",))
    assert validated(task, model, criterion)["loss"] == pytest.approx(
        expected, abs=1e-3
    )
    loader = task.eval_lm_dataloader(task.dataset("valid"), num_workers=0)
    found = eval_lm([model], task.dictionary, loader, remove_bos_token=bool(flags))
    assert float(found["loss"]) == pytest.approx(expected, abs=1e-4)


def test_eval_lm_refuses_a_context_window(raw):
    task = raw.task(f"test: {{{CHAT}}}", LM, "test")
    with pytest.raises(ValueError, match="--context-window would put other rows"):
        list(task.eval_lm_dataloader(task.dataset("test"), context_window=4))


def test_shares_times_losses_add_up_to_fairseqs(raw):
    recipe = f"valid: {{corpora: {{wiki: {{text: wiki}}, chat: {{{CHAT}}}}}}}"
    task, model, criterion = untrained(raw, recipe, "--corpus-metrics")
    stats = validated(task, model, criterion)
    total = sum(stats[f"share/{c}"] * stats[f"nll_loss/{c}"] for c in ("wiki", "chat"))
    assert total == pytest.approx(stats["loss"], abs=2e-3)
    assert stats["share/chat"] == pytest.approx(10 / 160, abs=1e-4)
    by_hand = bits_by_hand(task, model, PAIRS)
    assert stats["nll_loss/chat"] == pytest.approx(by_hand, abs=1e-3)


PYTHON_ROWS = """
import torch

def rows(task, split, gap=False):
    for n in range(300):
        tokens = torch.randint(5, 60, (20,), generator=torch.Generator().manual_seed(n))
        target = tokens.roll(-1)
        target[: 16 + n % 3] = task.dictionary.pad()
        if gap:
            target[0] = 5
        yield {"source": tokens, "target": target}

def listed(task, split, **options):
    return list(rows(task, split, **options))
"""


@pytest.mark.parametrize(
    "chat", [CHAT, "python: padded:listed", "python: padded:rows, epoch_size: 300"]
)
def test_a_tenth_by_tokens_is_a_tenth_of_the_targets_that_count(raw, chat):
    pairs = [(" ".join(WORDS[: 10 + n % 9]), "w1 " * (n % 5)) for n in range(300)]
    (raw.path / "chat.jsonl").write_text(jsonl(pairs))
    (raw.path / "padded.py").write_text(PYTHON_ROWS)
    recipe = (
        "train: {weight_by: tokens, epoch_size: 640, corpora: "
        f"{{wiki: {{text: wiki, weight: 9}}, chat: {{{chat}, weight: 1}}}}}}"
    )
    task, counts = raw.task(recipe, LM), torch.zeros(2, dtype=torch.long)
    for batch in batches(task):
        by_row = (batch["target"] != task.dictionary.pad()).sum(1)
        assert batch["ntokens"] == by_row.sum()
        counts.index_add_(0, batch["corpus"], by_row)
    assert counts[1] / counts.sum() == pytest.approx(0.1, abs=0.005)


def test_padding_in_python_rows_does_not_lower_the_perplexity(raw):
    (raw.path / "padded.py").write_text(PYTHON_ROWS)
    task, model, criterion = untrained(raw, "valid: {python: padded:listed}")
    torch.nn.init.zeros_(model.decoder.output_projection.weight)
    perplexity = validated(task, model, criterion)["ppl"]
    assert perplexity == pytest.approx(len(task.dictionary), rel=0.01)


def test_eval_lm_scores_a_target_with_a_gap(raw):
    (raw.path / "padded.py").write_text(PYTHON_ROWS)
    recipe = "valid: {python: padded:listed, args: {gap: true}}"
    task, model, criterion = untrained(raw, recipe)
    expected = validated(task, model, criterion)["loss"]
    loader = task.eval_lm_dataloader(task.dataset("valid"), num_workers=0)
    found = eval_lm([model], task.dictionary, loader)
    assert float(found["loss"]) == pytest.approx(expected, abs=1e-3)


def test_long_validation_prompts_are_an_error_unless_they_may_be_skipped(raw):
    (raw.path / "chat.jsonl").write_text(jsonl([("w1", "w2"), ("w1 " * 30, "w2")] * 50))
    recipe, skip = f"valid: {{{CHAT}}}", "--skip-invalid-size-inputs-valid-test"
    with pytest.raises(ValueError, match=f"50 of 100 prompts.*line 2.*{skip}"):
        raw.task(recipe, LM, "valid")
    assert len(raw.task(recipe, f"{LM} {skip}", "valid").dataset("valid")) == 50


def test_eval_lm_refuses_blocks_that_are_too_long_for_the_model(raw):
    def scored(flags):
        task = raw.task("test: {text: wiki}", f"{LM} {flags}", "test")
        loader = task.eval_lm_dataloader(task.dataset("test"), max_positions=24)
        return sum(batch["ntokens"] for batch in loader)

    skip = "--skip-invalid-size-inputs-valid-test"
    assert scored("") == 150
    assert scored("--add-bos-token") == 157
    with pytest.raises(ValueError, match=f"2 of 3 rows.*--tokens-per-sample.*{skip}"):
        scored("--tokens-per-sample 64")
    assert scored(f"--tokens-per-sample 64 {skip}") == 22


def test_a_long_row_is_dropped_and_counted(raw, caplog):
    pairs = [("w1 " * 20, "w2 " * 3), ("w1 " * 20, "w2 " * 4), ("w3", "w4")]
    (raw.path / "chat.jsonl").write_text(jsonl(pairs))
    counts = raw.counts(f"train: {{{CHAT}}}", LM)
    assert counts == {"train": {"rows": 2, "longer than 24 tokens": 1}}
    assert [
        len(row["source"])
        for row in raw.task(f"train: {{{CHAT}}}", LM).dataset("train")
    ] == [24, 3]
    assert "1 of 3 prompts" in caplog.text and "chat.jsonl, line 2" in caplog.text


def test_maps_and_filters_see_the_two_fields(raw):
    steps = "[truncate: {max_length: 3, field: prompt}, append: <sep>]"
    task = raw.task(f"train: {{{CHAT}, filter: {{min_length: 2}}, map: {steps}}}", LM)
    assert spelled(task) == [
        ("</s> w1 w2 <sep> w4 w5", "<pad> <pad> <pad> w4 w5 </s>"),
        ("</s> w6 <sep> w7 w8 w9", "<pad> <pad> w7 w8 w9 </s>"),
    ]


def test_cleaning_compares_prompts_and_responses(raw):
    (raw.path / "held.jsonl").write_text(jsonl([("w6", "w50")]))
    (raw.path / "chat.jsonl").write_text(jsonl([*PAIRS[:2], PAIRS[0], ("w1", "w4 w5")]))
    recipe = (
        f"train: {{{CHAT}, filter: {{unique: true, not_in: valid}}}}\n"
        f"valid: {{records: held.jsonl, {FIELDS}}}"
    )
    sources = [source for source, _ in spelled(raw.task(recipe, LM))]
    assert sources == ["</s> w1 w2 w3 w4 w5", "</s> w1 w4 w5"]


def test_vocab_and_preview_read_both_fields(raw, capsys):
    line = raw.arguments(f"train: {{{CHAT}}}", LM)
    dest = raw.path / "vocab"
    flags = f"--recipe {raw.path}/mix.yaml --dest {dest}"
    vocab.main(f"{flags} --task ext_language_modeling".split())
    assert set(WORDS[1:13]) <= set(Dictionary.load(str(dest / "dict.txt")).symbols)
    preview.main(f"{line} --max-tokens 100".split())
    assert re.search("w4 w5|w7 w8 w9", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("records: chat.jsonl, fields: {prompt: a}", "both `prompt` and `response`"),
        ("records: chat.jsonl, fields: {prompt: a, response: b, source: c}", "nothing"),
        (f"{CHAT}, documents: true", "documents"),
        (f"{CHAT}, map: [join: {{p: 0.5}}]", "`join` would put several prompts"),
        (f"{CHAT}, map: [append: {{token: <sep>, after_eos: true}}]", "after_eos"),
        (f"{CHAT}, map: [prepend: [{'w1, ' * 24}w1]]", "Raise --tokens-per-sample"),
    ],
)
def test_refusals(raw, node, message):
    with pytest.raises(ValueError, match=f"mix.yaml, line 1.*{message}"):
        raw.task(f"train: {{{node}}}", LM)


def test_an_adaptive_run_validates_as_eval_lm_scores(raw):
    (raw.path / "chat.jsonl").write_text(jsonl(PAIRS * 10))
    recipe = (
        "allow: [leaks]\n"
        "train: {weight_by: tokens, adapt: {toward: valid, every: 2}, corpora: "
        f"{{wiki: {{text: wiki, weight: 1}}, chat: {{{CHAT}, weight: 1}}}}}}\n"
        f"valid: {{{CHAT}}}"
    )
    common = f"--user-dir {PLUGIN} --max-tokens 48 --num-workers 0"
    training = run(
        f"fairseq-train {raw.arguments(recipe, LM)} {common} {OPTIMIZER} "
        "--max-update 6 --no-epoch-checkpoints --log-format json",
        cwd=raw.path,
    )
    scoring = run(
        f"fairseq-eval-lm {raw.arguments(recipe, '--task ext_language_modeling')} "
        f"{common} --path checkpoints/checkpoint_last.pt --gen-subset valid",
        cwd=raw.path,
    )
    assert "Evaluated 100 tokens" in scoring
    validated_loss = float(re.findall(r'"valid_loss": "([\d.]+)"', training)[-1])
    scored_loss = float(re.findall(r"Loss \(base 2\): ([\d.]+)", scoring)[0])
    assert scored_loss == pytest.approx(validated_loss, abs=1e-3)
