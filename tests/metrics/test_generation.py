"""The table with which ``fairseq-generate --corpus-metrics`` ends."""

import contextlib
import io
import random
import re
import shlex

import pytest
import sacrebleu
from fairseq import options
from fairseq_cli import generate

from support.commands import PLUGIN, TRANSFORMER, run, train
from support.corpora import write_recipe
from support.tiny_tokenizers import write_sentencepiece

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("generation")]

WORDS = ["red", "blue", "dog", "cat", "runs", "sleeps"]
DIRECTIONS = {"de-en": 14, "en-de": 9, "fr-en": 5}
CORPORA = ", ".join(f"{p}: {{text: test-{p}, pair: {p}}}" for p in DIRECTIONS)
TRAINING = CORPORA.replace("test-", "train-")
RECIPE = f"""
tokenizer: spm.model
language_tags: m2m
train: {{corpora: {{{TRAINING}}}}}
test: {{corpora: {{{CORPORA}}}}}
test_one: {{text: test-de-en, slice: {{start: 2}}, filter: {{min_length: 6}}}}
test_swapped: {{text: test-en-de, pair: en-de, map: [swap]}}
test_pairs: {{text: "test-{{source}}-{{target}}", pairs: [de-en, en-de, fr-en]}}
test_bare: {{text: bare}}
"""


def write_text(folder, name, pair, rows):
    """Write sentences whose translation is a copy, and return the targets."""
    rng = random.Random(f"{name}{pair}")
    lines = [" ".join(rng.choices(WORDS, k=rng.randint(4, 6))) for _ in range(rows)]
    targets = [f"{line}." for line in lines]
    if name == "test":
        # The dictionary lacks these letters. Two references differ only in them.
        lines[3] = lines[2]
        targets[2:4] = f"{lines[2]} Ωμέγα.", f"{lines[2]} Ж."
    for language, side in zip(pair.split("-"), (lines, targets), strict=True):
        path = folder / f"{name}-{pair}.{language}"
        path.write_text("\n".join([*side, ""]), encoding="utf-8")
    return targets


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A model that has half learnt three directions."""
    folder = tmp_path_factory.mktemp("generation")
    lines = []
    for pair, rows in DIRECTIONS.items():
        lines += write_text(folder, "train", pair, 200)
        write_text(folder, "test", pair, rows)
    (folder / "bare.de").write_text("red dog runs\n")
    write_sentencepiece(folder / "spm.model", lines, vocab_size=30)
    recipe = write_recipe(folder, RECIPE)
    run(f"fairseq-ext vocab --recipe {recipe} --dest {folder}/vocab -s de -t en")
    train(
        f"{folder}/vocab --task ext_translation --recipe {recipe} -s de -t en "
        f"{TRANSFORMER} --max-tokens 600 --max-update 50 --disable-validation",
        folder / "model",
    )
    return folder


def arguments(folder, flags):
    return (
        f"{folder}/vocab --task ext_translation --recipe {folder}/mix.yaml -s de -t en "
        f"--path {folder}/model/checkpoint_last.pt --cpu --beam 2 --max-len-b 12 "
        f"--num-workers 0 --no-progress-bar {flags}"
    )


def generated(folder, flags):
    parser = options.get_generation_parser()
    args = options.parse_args_and_arch(parser, shlex.split(arguments(folder, flags)))
    with contextlib.redirect_stdout(io.StringIO()) as output:
        generate.main(args)
    return output.getvalue()


def printed(output, letter="D"):
    """Return the first line of one kind for each sentence, by its number."""
    found = re.findall(rf"^{letter}-(\d+)\t(?:[-\d.e]+\t)?(.*)", output, re.M)
    return {int(number): text for number, text in reversed(found)}


def table(output):
    lines = output.rpartition("\ncorpus ")[2].splitlines()[1:]
    return {line.split()[0]: line.split()[1:] for line in lines}


def expected(corpora, **bleu):
    """Return sacreBLEU's scores for the hypotheses and references of each corpus."""
    scores = {
        name: [
            sacrebleu.corpus_bleu(hypotheses, [references], **bleu).score,
            sacrebleu.corpus_chrf(hypotheses, [references]).score,
        ]
        for name, (hypotheses, references) in corpora.items()
    }
    means = [sum(column) / len(scores) for column in zip(*scores.values(), strict=True)]
    return {
        **{
            name: [str(len(corpora[name][0])), *(f"{score:.2f}" for score in own)]
            for name, own in scores.items()
        },
        "mean": [f"{mean:.2f}" for mean in means],
    }


def lines_of(path):
    return path.read_text(encoding="utf-8").splitlines()


def by_direction(folder, output):
    hypotheses, start, found = printed(output), 0, {}
    for pair, rows in DIRECTIONS.items():
        references = lines_of(folder / f"test-{pair}.{pair[3:]}")
        found[pair] = [hypotheses[start + row] for row in range(rows)], references
        start += rows
    return found


def test_each_direction_has_sacrebleus_scores_on_its_own_file(project, tmp_path):
    flags = f"--user-dir {PLUGIN} --corpus-metrics --nbest 2 --results-path {tmp_path}"
    run(f"fairseq-generate {arguments(project, flags)}")
    output = (tmp_path / "generate-test.txt").read_text(encoding="utf-8")
    assert "<unk>" in printed(output, "T")[2]
    assert table(output) == expected(by_direction(project, output))
    assert len({scores[-2] for scores in table(output).values()}) == 4
    assert output.splitlines()[-1].startswith("mean")


def test_fairseqs_own_lines_stay_as_they_are(project):
    ours, plain = (generated(project, flags) for flags in ("--corpus-metrics", ""))
    assert ours.startswith(plain)
    assert plain.splitlines()[-1].startswith("Generate test")


def test_the_directions_of_pairs_are_scored_with_the_chosen_tokenizer(project):
    flags = "--corpus-metrics --scoring sacrebleu --sacrebleu-tokenizer char"
    flags += " --gen-subset test_pairs --batch-size 4 --one-corpus-batches"
    output = generated(project, flags)
    assert table(output) == expected(by_direction(project, output), tokenize="char")
    assert "tok:char" in output


def test_sliced_and_filtered_rows_keep_their_references(project):
    output = generated(project, "--corpus-metrics --gen-subset test_one")
    hypotheses, lines = printed(output), lines_of(project / "test-de-en.en")
    assert 2 < len(hypotheses) < len(lines) - 2 and min(hypotheses) >= 2
    texts = [*hypotheses.values()], [lines[number] for number in hypotheses]
    assert [*table(output).values()] == [*expected({"one": texts}).values()]


def test_a_swapped_corpus_is_scored_on_its_other_side(project):
    output = generated(project, "--corpus-metrics --gen-subset test_swapped")
    hypotheses = [text for _, text in sorted(printed(output).items())]
    texts = hypotheses, lines_of(project / "test-en-de.en")
    assert table(output)["mean"] == expected({"one": texts})["mean"]


def test_a_shard_says_that_it_is_one(project):
    shard = "--distributed-world-size 2 --distributed-rank 1"
    output = generated(project, f"--corpus-metrics --batch-size 4 {shard}")
    rows = [int(table(output)[pair][0]) for pair in DIRECTIONS]
    assert sum(rows) == len(printed(output)) < sum(DIRECTIONS.values())
    assert "one shard of 2" in output


def test_a_split_without_references_is_decoded_with_a_warning(project, caplog):
    output = generated(project, "--corpus-metrics --gen-subset test_bare")
    assert len(printed(output)) == 1 and "chrF" not in output
    assert "cannot score rows with no reference" in caplog.text


def test_text_in_pieces_is_joined_and_ids_are_decoded(folder):
    """Binarized rows have no file to read, and a file of pieces is not yet text."""
    for language in ("de", "en"):
        (folder / f"pieces.{language}").write_text("w1 w2 ne@@ w w3\n" * 3)
    corpora = "{ids: {binarized: b}, pieces: {text: pieces}}"
    recipe = write_recipe(folder, f"test: {{corpora: {corpora}}}")
    task = f"{folder / 'a'} --task ext_translation --max-tokens 300"
    train(f"{task} {TRANSFORMER} --max-update 1 --disable-validation", folder / "model")
    output = run(
        f"fairseq-generate {task} --user-dir {PLUGIN} --recipe {recipe} --remove-bpe "
        f"--path {folder}/model/checkpoint_last.pt --cpu --beam 1 --max-len-b 8 "
        "--prefix-size 2 --num-workers 0 --corpus-metrics"
    )
    hypotheses, references = (
        [text for _, text in sorted(printed(output, letter).items())] for letter in "DT"
    )
    assert table(output) == expected(
        {
            "ids": (hypotheses[:20], references[:20]),
            "pieces": (hypotheses[20:], ["w1 w2 new w3"] * 3),
        }
    )
