"""``score`` and ``translate`` give a line for each line, with fairseq's own values."""

import json
import math
import re
import shlex

import pytest
import sentencepiece
import torch

from fairseq_ext.by_line import corpus
from fairseq_ext.cli import score, translate
from support.by_line import ENGLISH, GERMAN, LONG, Project
from support.commands import PLUGIN, logged, run, train
from support.corpora import set_up, write_recipe
from support.labelled_speech import CTC, write_clips, write_folder
from support.language_models import LM, untrained, validated
from support.raw import RawFolder
from support.speech import WAV2VEC

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("by_line")]

PLAIN = "train: {text: crawl}"
#: Every third target belongs to another line.
CRAWLED = [ENGLISH[(n + 4) % 12] if n % 3 == 0 else t for n, t in enumerate(ENGLISH)]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("project"))


@pytest.fixture
def place(project, tmp_path):
    place = project.at(tmp_path)
    place.write(crawl_de=GERMAN, crawl_en=CRAWLED)
    return place


def losses(scores):
    return [row and pytest.approx(row[0], abs=1e-4) for row in scores]


def only(values, lines):
    return [value if line in lines else None for line, value in enumerate(values)]


def generated(place, recipe, flags):
    """Return the text of fairseq-generate's S-, T- and D- lines, by their numbers."""
    line = f"{place.arguments(recipe)} --user-dir {PLUGIN} --task ext_translation"
    output = run(f"fairseq-generate {line} {flags} --cpu --num-workers 0")
    found = {kind: {} for kind in "STD"}
    for kind, number, text in re.findall(
        r"^([STD])-(\d+)\t(?:.*\t)?(.*)", output, re.M
    ):
        found[kind][int(number)] = text
    return found


def test_loss_is_that_of_fairseq_validate_and_gain_finds_the_junk(place):
    recipe = f"{PLAIN}\nvalid: {{text: crawl}}"
    scores = place.scores(recipe)
    line = f"{place.arguments(recipe)} --user-dir {PLUGIN} --task ext_translation"
    output = run(f"fairseq-validate {line} --max-tokens 99 --log-format json --cpu")
    model = sentencepiece.SentencePieceProcessor(str(place.folder / "vocab/spm.model"))
    tokens = [len(pieces) + 2 for pieces in model.encode(CRAWLED)]  # A tag and </s>.
    mean = sum(n * loss for n, (loss, _) in zip(tokens, scores, strict=True)) / sum(
        tokens
    )
    assert mean == pytest.approx(float(logged(output)[-1]["valid_nll_loss"]), abs=1e-3)

    recipe = "train: {text: crawl, columns: out.tsv, where: {gain: {top: 0.66}}}"
    flags = place.arguments(recipe).partition(" --path")[0]
    task = set_up(f"{flags} --task ext_translation -s de -t en")
    ids = (
        task.load_dataset("train").corpora["train"].source_rows(torch.arange(8).numpy())
    )
    assert ids.tolist() == [n for n in range(12) if n % 3]
    # With the table that it is to write as `columns`, it scores every line again.
    assert place.scores(recipe) == scores


def test_gain_is_the_loss_after_another_source_less_the_loss(place):
    place.write(
        two_de=[GERMAN[0], GERMAN[0], GERMAN[4]],
        two_en=[ENGLISH[0], ENGLISH[0], ENGLISH[4]],
        crossed_de=[GERMAN[4], GERMAN[4], GERMAN[0]],
        crossed_en=[ENGLISH[0], ENGLISH[0], ENGLISH[4]],
    )
    scores, crossed = (
        place.scores(f"train: {{text: {n}}}") for n in ("two", "crossed")
    )
    assert [loss + gain for loss, gain in scores] == losses(crossed)
    alone = place.run(score, "train: {text: two, slice: {stop: 1}}", "--force")
    assert re.fullmatch(r"\d\.\d+\t", alone[1])


def test_lines_match_under_globs_pairs_slices_filters_noise_and_long_rows(place):
    plain = losses(place.scores("train: {text: crawl, pair: en-de}"))
    german = [*GERMAN[:6], LONG, GERMAN[1], "Hund", *GERMAN[6:]]
    english = [*CRAWLED[:6], LONG, CRAWLED[1], "dog", *CRAWLED[6:]]
    place.write(
        a1_de=german[:7], a1_en=english[:7], a2_de=german[7:], a2_en=english[7:]
    )
    place.write(held_de=GERMAN[11:], held_en=CRAWLED[11:])
    recipe = """
train:
  filter: {unique: true, not_in: valid}
  corpora:
    web:
      text: a*
      pairs: [de-en, en-de]
      slice: {start: 1}
      filter: {min_length: 4}
      augment: [upper_case: 0.5]
      map: [word_dropout: 0.5, join: 0.5]
    later: {text: not_yet_written}
valid: {text: held}
"""
    kept = only(plain, range(1, 11))
    scores = place.scores(recipe.replace("upper_case: 0.5", ""), "--corpus web/en-de")
    assert losses(scores) == [*kept[:6], None, None, None, *kept[6:]]
    scores = place.scores(
        recipe.replace("min_length: 4", ""), "--corpus web -s en -t de"
    )
    assert losses(scores[:8] + scores[9:]) == [*kept[:6], None, None, *kept[6:]]

    texts = place.translations(recipe, "--corpus web/de-en")
    assert [texts[n] for n in (0, 6, 7, 14)] == [""] * 4
    assert [*texts[1:6], *texts[9:14]] == ENGLISH[1:11]


def test_a_shuffled_slice_of_a_mix_leaves_each_line_in_its_place(place):
    recipe = "train: {slice: {stop: 0.5, shuffle: true}, corpora: {a: NODE, b: NODE}}"
    recipe = recipe.replace("NODE", "{text: crawl, slice: {start: 2, shuffle: true}}")
    flags = place.arguments(recipe).partition(" --path")[0]
    task = set_up(f"{flags} --task ext_translation -s de -t en")
    rows = task.load_dataset("train").corpora["b"]
    lines = rows.source_rows(torch.arange(len(rows)).numpy()).tolist()
    assert lines != sorted(lines)
    texts = place.translations(recipe, "--corpus b")
    assert [text or None for text in texts] == only(ENGLISH, lines)


def test_a_table_has_a_line_for_each_record_and_needs_no_target(place):
    rows = [json.dumps({"text": text, "keep": n != 2}) for n, text in enumerate(GERMAN)]
    place.write(mono_jsonl=[*rows[:5], "{broken", *rows[6:]])
    node = "records: mono.jsonl, fields: {source: text}, where: {keep: true}"
    texts = place.translations(f"train: {{{node}, bad_rows: skip}}")
    assert texts == ["" if n in (2, 5) else text for n, text in enumerate(ENGLISH)]


@pytest.mark.parametrize("flags", ["--beam 3 --lenpen 0.5", "--beam 1 --prefix-size 3"])
def test_translations_are_those_of_fairseq_generate(place, flags):
    place.write(
        odd_de=[*GERMAN, "", "Привет 世界", "hier Katze Ein"], odd_en=[*CRAWLED, *"aaa"]
    )
    recipe = "test: {text: odd, slice: {start: 1}}"
    flags += " -s de -t en --max-len-b 12"
    found = generated(place, recipe, flags)["D"]
    texts = place.translations(recipe, f"{flags} --corpus test")
    assert texts == ["", *(found[line] for line in range(1, 15))]


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--post-process sentencepiece",
        "--bpe sentencepiece --sentencepiece-model SPM",
    ],
)
def test_generate_numbers_rows_by_their_lines_and_sets_tags_apart(place, flags):
    place.write(four_de=[GERMAN[0], LONG, *GERMAN[2:4]], four_en=ENGLISH[:4])
    rows = [f"{de}\t{en}" for de, en in zip(GERMAN[4:8], ENGLISH[4:8], strict=True)]
    place.write(t_tsv=["de\ten", rows[0], f"{GERMAN[5]}\t", *rows[2:]])
    recipe = """
test:
  corpora:
    a: {text: four, filter: {max_length: 30}}
    b:
      records: t.tsv
      pairs: [de-en, en-de]
      fields: {source: "{source}", target: "{target}"}
      where: {"{source}": {not: null}, "{target}": {not: null}}
      slice: {stop: -1}
    c: {text: crawl, slice: {start: 10}, map: [prepend: <mask>, append: __en__]}
"""
    flags = flags.replace("SPM", f"{place.folder}/vocab/spm.model")
    found = generated(place, recipe, f"-s de -t en --beam 1 {flags}")
    assert found["S"] == {
        **{line: f"__de__ {GERMAN[line]}" for line in (0, 2, 3, 4, 6)},
        **{line + 4: f"__en__ {ENGLISH[line]}" for line in (4, 6)},
        **{line + 12: f"__de__ <mask> {GERMAN[line]} __en__" for line in (10, 11)},
    }
    assert found["D"][3] == found["T"][3] == ENGLISH[3]


def test_monolingual_text_goes_into_the_language_of_its_pair_or_of_the_flag(place):
    place.write(mono_en=ENGLISH)
    recipe = "train: {text: mono, pair: en-de, map: [truncate: 30]}"
    assert place.translations(recipe, "-s de -t en", "mono.de") == GERMAN
    # Its own output is no input, and so is neither protected nor read by the filter.
    recipe = "train: {text: mono, pair: en-de, filter: {max_length_ratio: 1.01}}"
    assert place.translations(recipe, "-s de -t en", "mono.de") == GERMAN
    recipe = "train: {text: mono, pair: en-en, map: [span_mask: 0.5]}"
    assert place.translations(recipe, "-s en -t de") == GERMAN


@pytest.mark.parametrize(
    ("command", "flags"),
    [(score, ""), (translate, "--sampling --beam 1 --temperature 3")],
)
def test_shards_give_the_very_same_file(place, monkeypatch, capsys, command, flags):
    monkeypatch.setattr(corpus, "_LEAST_ROWS", 4)
    recipe = "train: {text: crawl, slice: {start: 2, stop: -2}}"
    whole = place.run(command, recipe, flags, "whole")
    assert place.run(command, recipe, f"{flags} --shard 3/3") is None
    assert place.run(command, recipe, f"{flags} --shard 2/3") is None
    assert "same model, data and flags: 1\n" in capsys.readouterr().out
    assert place.run(command, PLAIN, f"{flags} --shard 1/3") is None  # Other data.
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert place.run(command, recipe, flags) == whole
    assert not list(place.folder.glob(".*"))


def test_nothing_is_overwritten_without_force_and_an_input_never(place, monkeypatch):
    place.write(
        out_tsv=["mine"], own_tsv=["gain", *range(12)], held_de="a", held_en="a"
    )
    with pytest.raises(FileExistsError, match="pass --force"):
        place.run(score, PLAIN)
    recipe = "train: {text: crawl, columns: own.tsv}\nvalid: {text: held}"
    inputs = "crawl.en", "held.de", "own.tsv", "vocab/dict.de.txt", place.project.model
    for command, dest in zip([translate, *[score] * 4], inputs, strict=True):
        with pytest.raises(FileExistsError, match="is an input"):
            place.run(command, recipe, "--force", dest)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(score.Scorer, "__call__", interrupt)
    with pytest.raises(KeyboardInterrupt):
        place.run(score, PLAIN, "--force")
    assert (place.folder / "out.tsv").read_text() == "mine\n"
    assert not list(place.folder.glob(".*"))


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        (score, "--corpus nwes", "no corpus 'nwes'. Did you mean `news`"),
        (score, "", "is a mix. Give --corpus one of news, made"),
        (score, "--corpus made", "is `synthetic`, so it has no files"),
        (score, "--corpus test", "'test': it has no targets"),
        (translate, "--corpus news --num-shards 2", "Use --shard"),
        (translate, "--corpus news --nbest 2", "one translation"),
    ],
)
def test_mistakes_are_named(place, command, flags, message):
    place.write(mono_de=GERMAN)
    made = "{synthetic: {rows: 3, length: 3}}"
    recipe = f"train: {{corpora: {{news: {{text: crawl}}, made: {made}}}}}"
    with pytest.raises(ValueError, match=message):
        place.run(command, f"{recipe}\ntest: {{text: mono}}", flags)
    assert not (place.folder / "out.tsv").exists()


def one_column(arguments, model, dest, flags=""):
    score.main(shlex.split(f"{arguments} --path {model} --dest {dest} --force {flags}"))
    header, *lines = dest.read_text().split("\n")[:-1]
    assert header == "loss"
    return [float(line) if line else None for line in lines]


def test_a_language_models_records_get_their_loss_and_read_back(tmp_path):
    long = " ".join("abc" * 20)
    texts = ["a b", "c\nb a", long, "a b", "b", "dropped"]
    rows = [{"text": text, "reply": "c c", "keep": text != "dropped"} for text in texts]
    for row in rows:
        turns = ("user", row["text"]), ("assistant", "c c")
        row["chat"] = [{"role": role, "content": content} for role, content in turns]
    raw = RawFolder(tmp_path).write({"a.jsonl": "\n".join(map(json.dumps, rows))})
    flags = "--sample-break-mode eos --add-bos-token"
    table = "records: a.jsonl, where: {keep: true}, filter: {unique: true}"
    text = f"{table}, fields: {{text: text}}"
    line = raw.arguments(f"train: {{{text}}}", f"{LM} {flags}")
    train(f"{line} --max-tokens 99 --max-update 3 --disable-validation", tmp_path / "m")
    model, dest = tmp_path / "m/checkpoint_last.pt", tmp_path / "loss.tsv"

    def validated_loss(node, row):
        recipe = f"valid: {{{node}, slice: {{start: {row}, stop: {row + 1}}}}}"
        task, fresh, criterion = untrained(raw, recipe, flags)
        fresh.load_state_dict(torch.load(model, weights_only=False)["model"])
        return pytest.approx(validated(task, fresh, criterion)["loss"], abs=1e-3)

    for fields in "prompt: text, response: reply", "messages: chat":
        node = f"{table}, fields: {{{fields}}}"
        found = one_column(raw.arguments(f"train: {{{node}}}", ""), model, dest)
        first, second, fifth = (validated_loss(node, row) for row in (0, 1, 4))
        assert found == [first, second, None, None, fifth, None]
    found = one_column(raw.arguments(f"train: {{{text}}}", ""), model, dest)
    assert [found[n] for n in (0, 1, 4)] == [validated_loss(text, n) for n in (0, 1, 4)]
    assert found[2] > 0 and found[3] is found[5] is None  # Long text is cut, and kept.

    node = "records: a.jsonl, fields: {text: text}, columns: loss.tsv"
    counts = raw.counts(f"train: {{{node}, where: {{loss: {{bottom: 0.5}}}}}}", LM)
    assert counts["train"]["where"] == 4


def test_ctc_gives_the_loss_of_each_clip_of_a_manifest_or_a_table(tmp_path):
    write_folder(tmp_path / "a", 4)
    # Padding would change a clip's loss. The third is too short for its transcript.
    lines = write_clips(tmp_path / "a", [2000, 900, 2000, 2000, 2000], split="valid")
    lines["ltr"][2] = "A B " * 40 + "|"
    (tmp_path / "a/valid.ltr").write_text("\n".join([*lines["ltr"], ""]))
    (tmp_path / "keep.tsv").write_text("keep\n1\n0\n0\n1\n1\n")
    valid = "valid: {task: a, columns: keep.tsv, where: {keep: 1}}"
    recipe = write_recipe(tmp_path, f"train: {{task: a}}\n{valid}")
    line = f"{tmp_path}/a --recipe {recipe} --max-update 1"
    train(
        f"{line} --task ext_audio_pretraining {WAV2VEC} --disable-validation",
        tmp_path / "w",
    )
    train(
        f"{line} --task ext_audio_finetuning {CTC} --max-tokens 12000 --zero-infinity "
        f"--w2v-path {tmp_path}/w/checkpoint_last.pt --min-sample-size 1000",
        tmp_path / "m",
    )
    expected = float(logged((tmp_path / "m/log").read_text())[-1]["valid_loss"])
    write_recipe(tmp_path, "valid: {task: a}")
    model, dest = tmp_path / "m/checkpoint_last.pt", tmp_path / "loss.tsv"
    found = one_column(f"{tmp_path}/a --recipe {recipe}", model, dest, "--corpus valid")
    assert [loss is None for loss in found] == [False, True, True, False, False]
    letters = {n: len(lines["ltr"][n].split()) for n in (0, 3, 4)}
    total = math.fsum(found[n] * count for n, count in letters.items())
    assert total / sum(letters.values()) == pytest.approx(expected, abs=2e-3)

    texts = [line.replace(" ", "").replace("|", " ") for line in lines["ltr"]]
    rows = [f"a/{n}valid.wav\t{text}\t{n}\n" for n, text in enumerate(texts)]
    (tmp_path / "clips.tsv").write_text("".join(["audio\ttext\tn\n", *rows]))
    node = "records: clips.tsv, where: {n: {not: 3}}, map: [speed: [0.8, 1.2]]"
    write_recipe(tmp_path, f"train: {{{node}}}")
    by_table = one_column(f"{tmp_path}/a --recipe {recipe}", model, dest)
    assert by_table == pytest.approx(only(found, {0, 4}), abs=1e-4)
