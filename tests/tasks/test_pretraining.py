"""The blocks, batches, words and languages of masked LM and denoising."""

import itertools
import pickle

import numpy as np
import pytest
import sentencepiece
from fairseq.tasks.masked_lm import MaskedLMTask

from fairseq_ext.cli import vocab
from support.corpora import assert_same, batches, iterator, write_recipe
from support.pretraining import FIRST_TAG, pairs_of, task_of, write_corpus
from support.tiny_tokenizers import write_gpt2

MODES = ["none", "complete", "complete_doc", "eos"]
BART = {"mask": 0.3, "mask_length": "span-poisson", "insert": 0.1, "rotate": 0.5}
NOISE = {"ext_masked_lm": {"mask_whole_words": True}, "ext_denoising": BART}
LANGUAGES = """
language_tags: mbart
train:
  corpora:
    de: {binarized: de, language: de}
    zh: {language: zh, corpora: {all: {binarized: zh}}}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("blocks"), 150, (1, 30))


def blocks_of(task):
    """Return the tokens of each row, before the noise."""
    pairs = pairs_of(task.dataset("train"))
    if isinstance(task, MaskedLMTask):
        return [np.where(target == 1, own, target).tolist() for own, target in pairs]
    return [target.tolist() for _, target in pairs]


@pytest.mark.parametrize("shorten", ["none", "truncate"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["masked_lm", "denoising"])
def test_blocks_are_stocks(folder, name, mode, shorten):
    flags = {"sample_break_mode": mode, "shorten_method": shorten}
    ours, stock = (
        task_of(task, folder / "de", tokens_per_sample=20, **flags)
        for task in (f"ext_{name}", name)
    )
    blocks = blocks_of(ours)
    assert blocks == blocks_of(stock)
    sizes = ours.dataset("train").sizes.reshape(len(blocks), -1)
    assert sizes[:, -1].tolist() == list(map(len, blocks))


def test_a_random_crop_is_a_stretch_of_its_line_in_the_listed_splits(folder):
    flags = {"sample_break_mode": "eos", "tokens_per_sample": 8}
    flags["shorten_method"] = "random_crop"
    lines, crops = (
        blocks_of(
            task_of("ext_masked_lm", folder / "de", shorten_data_split_list=s, **flags)
        )
        for s in ("valid", "valid,train")
    )
    shares = []
    for line, crop in zip(lines, crops, strict=True):
        start = line.index(crop[1])
        assert crop[1:] == line[start : start + 8]
        shares += [(start - 0.5) / (len(line) - 9)] if len(line) > 9 else []
    assert np.mean(shares) == pytest.approx(0.5, abs=0.1)


def test_denoising_keeps_the_last_token_of_lines_without_eos(folder):
    recipe = "train: {binarized: ., map: [append: {token: '[zh]', after_eos: true}]}"
    task = task_of("ext_denoising", folder / "de", recipe, sample_break_mode="eos")
    assert {tuple(row[-3:]) for row in blocks_of(task)} == {(2, FIRST_TAG + 1, 2)}


@pytest.mark.parametrize("mode", MODES)
def test_mbarts_rows_are_those_of_multilingual_denoising(folder, mode):
    flags = {"sample_break_mode": mode, "tokens_per_sample": 40}
    ours = task_of("ext_denoising", folder, LANGUAGES, **flags)
    stock = task_of(
        "multilingual_denoising",
        folder,
        add_lang_token=True,
        train_subset="none",  # Or it would draw the rows with replacement.
        **flags,
    )
    assert blocks_of(ours) == blocks_of(stock)
    for batch in batches(ours):
        starts = batch["net_input"]["prev_output_tokens"][:, 0]
        assert starts.tolist() == (FIRST_TAG + batch["corpus"]).tolist()


@pytest.mark.parametrize("name", NOISE)
def test_batches_are_collated_as_by_stock(folder, name):
    more = {"include_target_tokens": True} if "masked" in name else {}
    ours = task_of(name, folder / "de", tokens_per_sample=40, **NOISE[name], **more)
    stock = task_of(name[4:], folder / "de", **more).dataset("train")
    epochs = iterator(ours)
    rows = ours.dataset("train")
    found = list(epochs.next_epoch_itr())
    assert sum(len(batch["id"]) for batch in found) == len(rows)
    for batch in found:
        ids = batch["id"][batch["sort_order"].argsort()] if not more else batch["id"]
        samples = [rows[id] for id in ids.tolist()]
        for id, own in zip(ids.tolist(), samples, strict=True) if more else ():
            own["net_input.target_tokens"] = own["target"]
            own["net_input.src_id"] = id  # Only fairseq's git main collates it.
            own.update(ntokens=int(own["ntokens"]), nsentences=1)
        assert_same(batch, stock.collater(samples))
        assert batch["net_input"]["src_tokens"].numel() <= 200
        assert batch["target"].numel() <= 200


@pytest.mark.parametrize("name", NOISE)
@pytest.mark.parametrize("kinds", [("task", "binarized"), ("binarized", "task")])
def test_a_stock_loaders_rows_share_batches_with_ours(folder, name, kinds):
    recipe = "train: {{corpora: {{a: {{{}: de}}, b: {{{}: zh}}}}}}".format(*kinds)
    found = batches(task_of(name, folder, recipe, tokens_per_sample=40))
    assert any(len(batch["corpus"].unique()) == 2 for batch in found)
    assert {type(batch["ntokens"]) for batch in found} == {int}


def sources(found):
    return {
        id: tuple(token for token in row if token != 1)
        for batch in filter(None, found)
        for id, row in zip(
            batch["id"].tolist(), batch["net_input"]["src_tokens"].tolist(), strict=True
        )
    }


@pytest.mark.parametrize("name", NOISE)
def test_noise_is_new_for_each_use_and_the_same_for_any_reader(folder, name):
    def start(**arguments):
        recipe = "train: {corpora: {a: {binarized: de, ratio: 2}, b: {binarized: de}}}"
        task = task_of(name, folder, recipe, tokens_per_sample=64, **NOISE[name])
        return iterator(task, max_tokens=400, **arguments)

    epochs = start()
    first, second = (sources(epochs.next_epoch_itr()) for _ in range(2))
    assert len({*first.values(), *second.values()}) > 0.98 * 2 * len(first)
    ranks = [start(num_shards=3, shard_id=n, num_workers=n % 2) for n in range(3)]
    assert sources(b for rank in ranks for b in rank.next_epoch_itr()) == first
    stopped, resumed = start(), start()
    head = list(itertools.islice(stopped.next_epoch_itr(), 4))
    resumed.load_state_dict(stopped.state_dict())
    assert sources([*head, *resumed.next_epoch_itr()]) == first
    alone = pairs_of(pickle.loads(pickle.dumps(start().dataset)))
    assert {id: tuple(row) for id, (row, _) in enumerate(alone)} == first


TEXTS = {
    "de": "Donaudampfschiffe überqueren gemächlich verschneite Landschaften",
    "ru": "достопримечательности удивляют путешественников каждую осень",
    "hi": "विद्यार्थियों ने पुस्तकालय में किताबें पढ़ीं",
    "zh": "学生们每天在图书馆里安静地看书",
}


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    """Text in four scripts, its recipe, and what `vocab` makes of it."""
    folder, rng = tmp_path_factory.mktemp("raw"), np.random.default_rng(0)
    recipe = "tokenizer: spm.model\nlanguage_tags: mbart\ntrain:\n  corpora:\n"
    for language, text in TEXTS.items():
        lines = (" ".join(rng.permutation(text.split())) for _ in range(40))
        (folder / f"{language}.txt").write_text("\n".join(lines), "utf-8")
        recipe += f"    {language}: {{text: {language}.txt, language: {language}}}\n"
    path = write_recipe(folder, recipe)
    flags = f"--recipe {path} --dest {folder} --task ext_denoising --sentencepiece 100"
    vocab.main(flags.split())
    return folder, recipe


@pytest.mark.parametrize("name", NOISE)
def test_whole_words_come_from_the_recipes_tokenizer(raw, name):
    folder, recipe = raw
    flags = {"mask": 0.3, "mask_length": "word", "replace_length": -1}
    if name == "ext_masked_lm":
        recipe = recipe.replace("language_tags: mbart", "")
        flags = {"mask_whole_words": True, "mask_prob": 0.3, "random_token_prob": 0.0}
    task = task_of(name, folder, recipe, sample_break_mode="eos", **flags)
    symbols, mask = task.dictionary.symbols, task.mask_idx
    model = sentencepiece.SentencePieceProcessor(str(folder / "spm.model"))
    assert len(model.encode(TEXTS["ru"])) > 2 * len(TEXTS["ru"].split())
    splits, masked = np.zeros((2, len(TEXTS)), int)
    rows = zip(pairs_of(task.dataset("train")), blocks_of(task), strict=True)
    for number, ((source, _), block) in enumerate(rows):
        is_inside = [symbols[token][0] not in "▁<[" for token in block[1:]]
        splits[number // 40] += (np.diff(source == mask) & is_inside).sum()
        masked[number // 40] += (source == mask).sum()
    assert masked.all()
    assert (splits > 0).tolist() == [
        False,
        False,
        False,
        True,
    ]  # Chinese has no spaces.


@pytest.mark.parametrize(
    ("name", "recipe", "flags", "message"),
    [
        ("denoising", None, {"permute": 0.1}, "--permute cannot be honoured"),
        ("denoising", None, {"mask": 1.5}, "--mask is a share"),
        ("denoising", None, {"replace_length": -1}, "needs --replace-length 1 or 0"),
        ("denoising", None, {"tokens_per_sample": 2}, "must be over 2"),
        ("denoising", "language_tags: m2m\ntrain: {binarized: .}", {}, "mbart for"),
        (
            "denoising",
            "language_tags: mbart\ntrain: {binarized: .}",
            {},
            "language: de",
        ),
        ("denoising", "language_tags: mbart\ntrain: {task: .}", {}, "finished samples"),
        ("denoising", "language_tags: mbart\nvalid: {task: .}", {}, "no language tags"),
        (
            "denoising",
            "language_tags: mbart\ntrain: {binarized: ., language: fr}",
            {},
            r"tag \[fr\] is not in the dictionary",
        ),
        ("masked_lm", "language_tags: mbart\ntrain: {binarized: .}", {}, "Remove it"),
        ("masked_lm", None, {"mask_prob": 0.0}, "--mask-prob must be"),
        ("masked_lm", None, {"random_token_prob": 0.95}, "at most 1 together"),
        ("masked_lm", "train: {task: .}", {"mask_whole_words": True}, "needs --bpe"),
    ],
)
def test_what_cannot_be_honoured_is_named(folder, name, recipe, flags, message):
    with pytest.raises(ValueError, match=message):
        task_of(f"ext_{name}", folder / "de", recipe, **flags)


def test_gpt2s_full_stop_ends_a_sentence_with_no_bpe_flag(tmp_path):
    write_gpt2(tmp_path / "gpt2")
    (tmp_path / "text.txt").write_text(" one. two. three.\n" * 60)
    recipe = "tokenizer: {gpt2: [gpt2/encoder.json, gpt2/vocab.bpe]}\n"
    recipe += "train: {text: text.txt}"
    path = write_recipe(tmp_path, recipe)
    vocab.main(f"--recipe {path} --dest {tmp_path} --task ext_denoising".split())
    flags = {"sample_break_mode": "eos", "permute_sentences": 1}
    task = task_of("ext_denoising", tmp_path, recipe, **flags)
    sources = {tuple(source) for source, _ in pairs_of(task.dataset("train"))}
    assert len(sources) == 6
    assert {source[-2] for source in sources} == {task.dictionary.index("13")}
