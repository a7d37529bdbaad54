"""``messages``: a chat is one row, and only its responses count."""

import csv
import io
import json
import math
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from fairseq.data import Dictionary
from fairseq_cli.eval_lm import eval_lm

from fairseq_ext.cli import prepare, preview, vocab
from fairseq_ext.testing import check_dataset
from support.commands import OPTIMIZER, PLUGIN, run
from support.corpora import batches
from support.language_models import LM, spelled, untrained, validated
from support.raw import RawFolder

pytestmark = pytest.mark.slow

CHAT = "records: chat.jsonl, fields: {messages: messages}"
TURNS = 'turns: {user: "Q: ", assistant: "A:"}'
WORDS = [f"w{number}" for number in range(60)]
CHATS = [
    [("system", "w0"), ("user", "w1 w2"), ("assistant", "w3")],
    [("user", "w4"), ("assistant", "w5 w6"), ("user", "w7"), ("assistant", "w8\nw9")],
    [("assistant", "w10"), ("assistant", ""), ("user", "w11")],
]
ROWS = [
    ("</s> w0 w1 w2 w3", "<pad> <pad> <pad> w3 </s>"),
    ("</s> w4 w5 w6 </s> w7 w8 w9", "<pad> w5 w6 </s> <pad> w8 w9 </s>"),
    ("</s> w10 </s> </s>", "w10 </s> </s> <pad>"),
]


def records(chats):
    return [{"messages": [{"role": r, "content": t} for r, t in c]} for c in chats]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


@pytest.fixture
def raw(tmp_path):
    files = {"chat.jsonl": jsonl(records(CHATS)), "wiki": "w20 w21 w22 w23\n" * 30}
    return RawFolder(tmp_path).write(files, " ".join([*WORDS, "<tag> Q: A:"]))


def rows_of(raw, node):
    return spelled(raw.task(f"train: {{{node}}}", LM))


def test_a_chat_is_one_row_with_a_target_for_each_response(raw):
    task = raw.task(f"train: {{{CHAT}}}", LM)
    assert spelled(task) == ROWS
    assert sum(batch["ntokens"] for batch in batches(task)) == 11
    check_dataset(task.dataset("train"))


def test_the_text_before_a_turn_is_read_and_not_predicted(raw):
    assert rows_of(raw, f"{CHAT}, {TURNS}")[0] == (
        "</s> w0 Q: w1 w2 A: w3",
        "<pad> <pad> <pad> <pad> <pad> w3 </s>",
    )


@pytest.mark.parametrize("name", ["a.json", "a.parquet", "a.csv", "shared.jsonl"])
def test_every_format_and_spelling_gives_the_same_rows(raw, name):
    rows, path = records(CHATS), raw.path / name
    if name == "a.json":
        path.write_text(json.dumps(rows, indent=2))
    elif name == "a.parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif name == "a.csv":
        cells = [["id", "messages"], *([1, json.dumps(r["messages"])] for r in rows)]
        csv.writer(text := io.StringIO()).writerows(cells)
        path.write_text(text.getvalue())
    else:
        names = {"user": "human", "assistant": "GPT", "system": "system"}
        turns = ([{"from": names[r], "value": t} for r, t in chat] for chat in CHATS)
        path.write_bytes(jsonl({"messages": chat} for chat in turns))
    node = f"records: {name}, fields: {{messages: messages}}, {TURNS}"
    assert rows_of(raw, node) == rows_of(raw, f"{CHAT}, {TURNS}")


@torch.no_grad()
def bits_by_hand(task, model, start):
    losses, before_turn = [], {"user": ["Q:"], "assistant": ["A:"], "system": []}
    for chat in CHATS:
        seen = list(start)
        for role, text in chat:
            seen += before_turn[role]
            if role != "assistant":
                seen += text.split()
                continue
            for word in [*text.split(), "</s>"]:
                ids = torch.tensor([[task.dictionary.index(w) for w in seen]])
                scores = model(ids)[0][0, -1].log_softmax(-1)
                losses.append(-scores[task.dictionary.index(word)].item())
                seen.append(word)
    return sum(losses) / len(losses) / math.log(2)


@pytest.mark.parametrize("flags", ["", "--add-bos-token"])
def test_the_loss_and_eval_lm_equal_the_loss_by_hand(raw, flags):
    task, model, criterion = untrained(raw, f"valid: {{{CHAT}, {TURNS}}}", flags)
    expected = bits_by_hand(task, model, ["<s>"] * bool(flags) + ["</s>"])
    loss = validated(task, model, criterion)["loss"]
    assert loss == pytest.approx(expected, abs=1e-3)
    loader = task.eval_lm_dataloader(task.dataset("valid"), num_workers=0)
    found = eval_lm([model], task.dictionary, loader, remove_bos_token=bool(flags))
    assert float(found["loss"]) == pytest.approx(expected, abs=1e-4)


def test_truncate_and_prepend_keep_the_targets_in_place(raw):
    steps = "[truncate: {max_length: 4, keep: end}, prepend: <tag>]"
    task = raw.task(f"train: {{{CHAT}, map: {steps}}}", LM)
    assert spelled(task)[:2] == [
        ("</s> <tag> w1 w2 w3", "<pad> <pad> <pad> w3 </s>"),
        ("</s> <tag> w7 w8 w9", "<pad> <pad> w8 w9 </s>"),
    ]
    check_dataset(task.dataset("train"))


def test_a_chat_that_truncate_leaves_no_response_is_dropped_and_counted(raw):
    node = f"{CHAT}, map: [truncate: {{max_length: 2}}]"
    assert rows_of(raw, node) == [("</s> w4", "<pad> w5"), ("</s> w10", "w10 </s>")]
    counts = raw.counts(f"train: {{{node}}}", LM)
    assert counts == {"train": {"rows": 2, "no response left by truncate": 1}}


@pytest.mark.parametrize("maps", ["", ", map: [truncate: {max_length: 9, keep: end}]"])
def test_a_share_by_tokens_counts_the_responses(raw, maps):
    chats = [
        [("user", "w1 " * (3 + n % 4)), ("assistant", "w2 " * (n % 3))] * 2
        for n in range(300)
    ]
    raw.write({"chat.jsonl": jsonl(records(chats))})
    recipe = (
        "train: {weight_by: tokens, epoch_size: 640, corpora: "
        f"{{wiki: {{text: wiki, weight: 9}}, chat: {{{CHAT}{maps}, weight: 1}}}}}}"
    )
    task, counts = raw.task(recipe, LM), torch.zeros(2, dtype=torch.long)
    for batch in batches(task):
        by_row = (batch["target"] != task.dictionary.pad()).sum(1)
        counts.index_add_(0, batch["corpus"], by_row)
    assert counts[1] / counts.sum() == pytest.approx(0.1, abs=0.005)


def test_slices_and_cleaning_take_or_leave_a_chat_whole(raw):
    # The same words in other turns are another chat, and a shared turn is no leak.
    moved = [("system", "w0"), ("user", "w1"), ("assistant", "w2 w3")]
    chats = [CHATS[2], *CHATS[:2], CHATS[0], moved, CHATS[2]]
    raw.write({"chat.jsonl": jsonl(records(chats))})
    tests = "filter: {unique: true, not_in: valid}"
    recipe = (
        f"train: {{{CHAT}, slice: {{start: 1}}, {tests}}}"
        f"\nvalid: {{{CHAT}, {TURNS}, slice: {{stop: 1}}}}"
    )
    assert spelled(raw.task(recipe, LM)) == [
        *ROWS[:2],
        ("</s> w0 w1 w2 w3", "<pad> <pad> w2 w3 </s>"),
    ]
    assert rows_of(raw, f"{CHAT}, filter: {{max_length: 4}}") == [ROWS[2]] * 2


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (None, "the value is missing"),
        ("hello", "is not a list of turns"),
        ([], "no turn is of `assistant` or `gpt`"),
        ([{"role": "bot", "content": "w1"}], r"nothing to learn.*\['bot'\]"),
        ([{"role": "assistant", "content": None}], "turn 0 .* needs text"),
        ([{"role": "assistant", "content": [{"text": "w1"}]}], "turn 0 .* needs text"),
        ([{"role": "assistant", "content": "", "tool_calls": [1]}], "`tool_calls`"),
    ],
)
def test_a_bad_chat_is_an_error_with_its_line_or_is_counted(raw, cell, message):
    rows = [*records(CHATS * 4), {"messages": cell, "kind": "odd"}]
    raw.write({"chat.jsonl": jsonl(rows)})
    with pytest.raises(ValueError, match=f"chat.jsonl, line 13.*{message}"):
        rows_of(raw, CHAT)
    counts = raw.counts(f"train: {{{CHAT}, bad_rows: skip}}", LM)
    assert counts == {"train": {"rows": 12, "bad_rows": 1}}
    assert rows_of(raw, f"{CHAT}, where: {{kind: null}}") == ROWS * 4


def test_vocab_prepare_and_preview_read_chats_in_several_files(raw, capsys):
    raw.write({f"part{n}.jsonl": jsonl(records([c])) for n, c in enumerate(CHATS)})
    node = f'records: "part*.jsonl", fields: {{messages: messages}}, {TURNS}'
    line, dest = raw.arguments(f"train: {{{node}}}", LM), raw.path / "vocab"
    flags = f"--recipe {raw.path}/mix.yaml --dest {dest} --task ext_language_modeling"
    vocab.main(flags.split())
    symbols = Dictionary.load(str(dest / "dict.txt")).symbols[4:]
    words = {s for s in symbols if not s.startswith(("madeupword", "<mask>"))}
    assert words == {*WORDS[:12], "Q:", "A:"}
    assert not prepare.main(line.split())
    preview.main(f"{line} --max-tokens 100".split())
    assert "w5 w6 </s> w8 w9" in capsys.readouterr().out
    assert rows_of(raw, node) == rows_of(raw, f"{CHAT}, {TURNS}")


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("records: chat.jsonl, fields: {messages: a, prompt: b}", "nothing else"),
        ("records: chat.jsonl, fields: {messages: [a, b]}", "takes one column"),
        ("records: chat.jsonl, fields: {messages: chat}", "there is no column 'chat'"),
        (f"records: chat.jsonl, {TURNS}", "`turns` goes with"),
        (f"{CHAT}, turns: {{asistant: a}}", "Did you mean `assistant`"),
        (f"{CHAT}, turns: {{user: a, human: b}}", "twice"),
        (f"{CHAT}, documents: true", "documents"),
        (f"{CHAT}, augment: [upper_case: 0.5]", "cannot change a chat"),
        (f"{CHAT}, map: [word_dropout: 0.1]", "only the maps"),
        (f"{CHAT}, map: [truncate: {{max_length: 4, field: prompt}}]", "no field"),
    ],
)
def test_refusals(raw, node, message):
    with pytest.raises(ValueError, match=f"mix.yaml, line 1.*{message}"):
        rows_of(raw, node)


@pytest.mark.parametrize("name", ["chat.jsonl", "chat.parquet"])
@pytest.mark.parametrize("last", ["1", "-1"])
def test_turns_by_position_are_refused_if_a_chat_opens_with_a_system(raw, name, last):
    rows = records([CHATS[1], CHATS[0]])
    raw.write({"chat.jsonl": jsonl(rows)})
    pq.write_table(pa.Table.from_pylist(rows), raw.path / "chat.parquet")
    fields = f"{{prompt: messages.0.content, response: messages.{last}.content}}"
    node = f"records: {name}, fields: {fields}"
    with pytest.raises(ValueError, match=r"(line|row) 2.*\{messages: messages\}"):
        rows_of(raw, node)
    assert len(rows_of(raw, f"{node}, where: {{messages.0.role: user}}")) == 1


def test_validation_and_the_scoring_commands_agree_and_leave_no_row_out(raw):
    long = [("user", "w1 " * 30), ("assistant", "w2")]
    raw.write({"long.jsonl": jsonl(records([*CHATS, long]))})
    recipe = (
        f"allow: [leaks]\ntrain: {{{CHAT}}}\nvalid: {{{CHAT}}}\n"
        "test: {records: long.jsonl, fields: {messages: messages}}"
    )
    common = f"--user-dir {PLUGIN} --max-tokens 48 --num-workers 0"
    skip = "--skip-invalid-size-inputs-valid-test"
    training = run(
        f"fairseq-train {raw.arguments(recipe, LM)} {common} {OPTIMIZER} {skip} "
        "--max-update 2 --no-epoch-checkpoints --log-format json --num-workers 1",
        cwd=raw.path,
    )
    data = raw.arguments(recipe, "--task ext_language_modeling")
    flags = f"{data} {common} --path checkpoints/checkpoint_last.pt"
    scoring = run(f"fairseq-eval-lm {flags} {skip}", cwd=raw.path)
    assert "Evaluated 11 tokens" in scoring
    validated_loss = float(re.findall(r'"valid_loss": "([\d.]+)"', training)[-1])
    scored_loss = float(re.findall(r"Loss \(base 2\): ([\d.]+)", scoring)[0])
    assert scored_loss == pytest.approx(validated_loss, abs=1e-3)
    for command in ("fairseq-eval-lm", "fairseq-validate --valid-subset test"):
        refusal = run(f"{command} {flags}", cwd=raw.path, fails=True)
        assert "long.jsonl, line 4" in refusal and skip in refusal
