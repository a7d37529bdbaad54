"""register_recipe_task must never break a task that worked."""

import json
import shutil
from collections import Counter, OrderedDict
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from fairseq.data import BaseWrapperDataset, RoundRobinZipDatasets
from fairseq.data.audio.multi_modality_dataset import (
    ModalityDatasetItem,
    MultiModalityDataset,
)
from fairseq.data.iterators import GroupedEpochBatchIterator
from fairseq.data.multi_corpus_dataset import MultiCorpusDataset
from fairseq.tasks import TASK_REGISTRY, FairseqTask, register_task
from fairseq.tasks.translation import TranslationConfig, TranslationTask

from fairseq_ext import register_recipe_task
from fairseq_ext.samples.seeding import seeded
from fairseq_ext.tasks.mixin import RecipeTask
from support.commands import OPTIMIZER, ROOT, TRANSFORMER, run, same_weights
from support.corpora import (
    batches,
    iterator,
    make_dictionary,
    origins,
    pair_dataset,
    sentences,
    set_up,
    write_lines,
    write_pairs,
    write_recipe,
    write_rows,
)
from support.speech import write_speech

STOCK = sorted(
    name
    for name, task in TASK_REGISTRY.items()
    if task.__module__.startswith("fairseq.")
)
QUIET_BART = "--mask 0 --permute-sentences 0 --rotate 0 --replace-length 1"
BLOCKS = "--tokens-per-sample 32"
CLASSES = "classes --num-classes 2 --criterion sentence_prediction --max-positions 99"
LETTERS = "audio --labels ltr --enable-padding"
UNITS = "--labels \"['km']\" --label-rate 50 --pad-audio --max-sample-size 9000"
#: The folder and the flags that each of fairseq's tasks is tried with.
CASES = {
    "audio_classification": LETTERS,
    "audio_finetuning": LETTERS,
    "audio_pretraining": "audio --enable-padding",  # Random crops would differ.
    "cross_lingual_lm": f"lines {BLOCKS} --monolingual-langs de,en",
    "denoising": f"lines {BLOCKS} {QUIET_BART}",
    "dummy_lm": f"{BLOCKS} --dataset-size 9 --batch-size 2",
    "dummy_masked_lm": f"{BLOCKS} --dataset-size 9 --batch-size 2",
    "dummy_mt": "--dataset-size 9 --batch-size 2",
    "frm_text_to_speech": "spectra --n-frames-per-step 1",
    "hubert_pretraining": f"audio {UNITS}",
    "language_modeling": f"lines {BLOCKS}",
    "legacy_masked_lm": f"documents {BLOCKS} --break-mode doc --dataset-impl mmap",
    "masked_lm": f"lines {BLOCKS}",
    "multilingual_denoising": f"languages {BLOCKS} {QUIET_BART}",
    "multilingual_language_modeling": f"languages {BLOCKS} --arch lstm_lm "
    "--multilang-sampling-alpha 0.5",
    "multilingual_masked_lm": f"languages {BLOCKS}",
    "multilingual_translation": "pairs --lang-pairs de-en,fr-en",
    "multires_hubert_pretraining": f"audio {UNITS} --label-rate-ratios [1,1]",
    "nlu_finetuning": LETTERS,
    "online_backtranslation": "languages --mono-langs de,en --valid-lang-pairs de-en",
    "semisupervised_translation": "pairs --lang-pairs de-en,fr-en",
    "sentence_prediction": CLASSES,
    "sentence_prediction_adapters": CLASSES,
    "sentence_ranking": "classes --criterion sentence_ranking --num-classes 1 "
    "--arch roberta --max-positions 99",
    "simul_speech_to_text": "spectra",
    "simul_text_to_text": "pairs -s de -t en",
    "span_masked_lm": f"lines {BLOCKS}",
    "speech_dlm_task": f"lines {BLOCKS} --channels de,en",
    "speech_to_speech": "units --target-is-code --target-code-size 9",
    "speech_to_text": "spectra",
    "speech_unit_modeling": "units/config.json",
    "text_to_speech": "spectra --n-frames-per-step 1",
    "translation": "pairs -s de -t en",
    "translation_from_pretrained_bart": "pairs -s de -t en --langs de,en",
    "translation_from_pretrained_xlm": "pairs -s de -t en",
    "translation_lev": "pairs -s de -t en",
    "translation_multi_simple_epoch": "pairs --lang-pairs de-en,fr-en --langs de,en,fr",
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A folder of tiny data in each layout that fairseq's tasks read."""
    root = tmp_path_factory.mktemp("layouts")
    write_pairs(root / "pairs", 40)
    write_pairs(root / "pairs", 25, 1, pair="fr-en")
    for name in ("lines", "languages/de", "classes/input0"):
        write_lines(root / name, 40)
    write_lines(root / "languages/en", 20)
    write_lines(root / "classes/input1", 40, 1)
    write_lines(root / "classes/label", 40)
    write_rows(root / "classes/label/train", [torch.tensor([4, 2])] * 40)
    (root / "classes/label/train.label").write_text("0\n" * 40)
    write_lines(root / "documents", 1)
    breaks = [
        torch.tensor([2]) if n % 5 == 4 else row for n, row in enumerate(sentences(40))
    ]
    write_rows(root / "documents/train", breaks)
    make_dictionary().save(str(root / "languages/dict.txt"))
    for language in ("de", "en"):
        write_rows(root / f"lines/train.{language}", sentences(40))
        shutil.copy(root / "lines/dict.txt", root / f"lines/dict.{language}.txt")

    write_speech(root / "audio", "audio_pretraining", 12)
    clips = [
        line.split("\t")
        for line in (root / "audio/train.tsv").read_text().splitlines()[1:]
    ]
    for kind in ("ltr", "km"):
        shutil.copy(root / "audio/dict.txt", root / f"audio/dict.{kind}.txt")
        lines = [" ".join(["w1"] * (int(samples) // 320)) for _, samples in clips]
        (root / f"audio/train.{kind}").write_text("\n".join(lines) + "\n")

    write_speech(root / "spectra", "speech_to_text", 12)
    (root / "spectra/config.yaml").write_text("input_feat_per_channel: 8\nfeatures: {}")
    rows = [
        line.split("\t")
        for line in (root / "spectra/train.tsv").read_text().splitlines()[1:]
    ]
    shutil.copytree(root / "spectra", root / "units")
    (root / "units/train.tsv").write_text(
        "id\tsrc_audio\tsrc_n_frames\ttgt_audio\ttgt_n_frames\n"
        + "".join(f"{row[0]}\t{row[1]}\t{row[2]}\t1 2 3\t3\n" for row in rows)
    )
    manifest = root / "units/train"
    config = {"n_units": 9, "sampling_rate": 16_000, "code_hop_size": 320}
    config["manifests"] = {"train": str(manifest)}
    (root / "units/config.json").write_text(json.dumps(config))
    for name, text in ("leng", "3\n2\n4\n"), ("path", "a\nb\nc\n"):
        manifest.with_suffix(f".{name}.txt").write_text(text)
    for name, kind in ("code", int), ("dur", int), ("f0", "f4"):
        np.save(manifest.with_suffix(f".{name}.npy"), np.arange(9, dtype=kind))
    torch.save({}, manifest.with_suffix(".f0_stat.pt"))
    for path in root.rglob("dict*.txt"):  # Some tasks add it, and refuse a second.
        path.write_text(path.read_text().replace("<mask>", "<spare>"))
    return root


def registered(base):
    name = f"with_recipes_{base if isinstance(base, str) else base.__name__}"
    if name not in TASK_REGISTRY:
        register_recipe_task(name, base)
    return name


def first_epoch(line):
    with seeded(0):
        task = set_up(line)
        task.load_dataset("train", epoch=1, combine=True)
        limit = task.max_positions()
        found = task.get_batch_iterator(
            task.dataset("train"),
            max_tokens=12_000,
            max_sentences=4,
            max_positions=limit,
            ignore_invalid_inputs=True,
        )
        return list(found.next_epoch_itr())


def plain(value):
    """Return a batch as lists and dicts, whatever a task makes it of."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return value.tolist() if hasattr(value, "tolist") else value


@pytest.mark.slow
@pytest.mark.parametrize("name", STOCK)
def test_with_no_recipe_each_of_fairseqs_tasks_gives_its_own_batches(
    name, root, caplog
):
    caplog.set_level("WARNING", "fairseq")  # legacy_masked_lm's logging is malformed.
    flags = CASES[name] if name.startswith("dummy") else f"{root}/{CASES[name]}"
    ours = registered(name)
    try:
        expected = first_epoch(f"{flags} --task {name}")
    except (ImportError, AttributeError, TypeError) as error:
        if f"| `{name}` |" not in (ROOT / "docs/tasks.md").read_text():
            raise
        pytest.skip(f"fairseq's own task does not run, as the manual says: {error}")
    assert expected
    assert plain(first_epoch(f"{flags} --task {ours}")) == plain(expected)


class Clashing(TranslationTask):
    """Has names that a mixin might have wanted."""

    schema_class = stock_class = "mine"

    def __init__(self, *args):
        super().__init__(*args)
        self.options = self.schema = self.recipe = self.data_folder = "mine"

    def prepare(self):
        return "mine"

    construct = builder = node_of = load_folder = own_state = prepare


@pytest.mark.slow
def test_the_mixin_has_only_fairseqs_names_and_prefixed_ones(folder):
    layers = [cls for cls in RecipeTask.__mro__ if cls is not object]
    names = {name for cls in layers for name in vars(cls) if name[:2] != "__"}
    own = {name for name in names if not hasattr(FairseqTask, name)}
    assert own and all(name.lstrip("_").startswith("ext_") for name in own)

    recipe = write_recipe(folder, "train: {corpora: {b: {task: b, ratio: 2}}}")
    task = set_up(f"{folder / 'a'} --task {registered(Clashing)} --recipe {recipe}")
    assert Counter(origins(batches(task))) == {(1, row): 2 for row in range(40)}
    assert {task.options, task.schema, task.recipe, task.prepare()} == {"mine"}


class Sampling(TranslationTask):
    def load_dataset(self, split, **kwargs):
        parts = OrderedDict(a=pair_dataset(100, 0), b=pair_dataset(100, 1))
        self.datasets[split] = MultiCorpusDataset(parts, [0.9, 0.1], seed=1)


class RepeatingDataset(BaseWrapperDataset):
    def ordered_indices(self):
        return np.arange(40) % 10


class Repeating(TranslationTask):
    def load_dataset(self, split, **kwargs):
        self.datasets[split] = RepeatingDataset(pair_dataset(20))


class RoundRobin(TranslationTask):
    def load_dataset(self, split, **kwargs):
        parts = {"a": pair_dataset(30, 0), "b": pair_dataset(11, 1)}
        self.datasets[split] = RoundRobinZipDatasets(parts)

    def max_positions(self):
        return {"a": (12, 12), "b": (99, 99)}


class Modalities(TranslationTask):
    def load_dataset(self, split, **kwargs):
        self.datasets[split] = MultiModalityDataset(
            [
                ModalityDatasetItem(name, pair_dataset(30, seed), (99, 99), 100)
                for seed, name in enumerate(["text", "speech"])
            ]
        )

    def get_batch_iterator(self, dataset, seed=1, **unused):
        samplers = dataset.get_batch_samplers([1, 2], 1, seed)
        return GroupedEpochBatchIterator(dataset, dataset.collater, samplers, seed=seed)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [None, "valid: {task: b}"])
@pytest.mark.parametrize("base", [Sampling, Repeating, RoundRobin, Modalities])
def test_a_dataset_that_samples_or_batches_for_itself_goes_on_doing_so(
    folder, base, recipe
):
    if base.__name__ not in TASK_REGISTRY:
        register_task(base.__name__, dataclass=TranslationConfig)(base)
    flags = f"--recipe {write_recipe(folder, recipe)}" if recipe else ""
    expected = first_epoch(f"{folder / 'a'} --task {base.__name__}")
    found = first_epoch(f"{folder / 'a'} --task {registered(base)} {flags}")
    if base is Sampling:
        assert Counter(seed for seed, _ in origins(found)) == {0: 180, 1: 20}
    if recipe and base in (Sampling, Repeating):  # Ties are then broken our way.
        assert Counter(origins(found)) == Counter(origins(expected))
    else:
        assert plain(found) == plain(expected)


@pytest.mark.slow
@pytest.mark.parametrize("base", [Sampling, Repeating, RoundRobin, Modalities])
def test_as_a_corpus_of_a_recipe_such_a_dataset_is_refused_by_name(folder, base):
    recipe = write_recipe(folder, "train: {task: b}")
    with pytest.raises(ValueError, match="[A-Za-z]+Datasets? .* would be lost"):
        first_epoch(f"{folder / 'a'} --task {registered(base)} --recipe {recipe}")


@pytest.mark.slow
def test_with_no_recipe_a_plain_task_still_resumes_on_other_ranks(folder):
    line = f"{folder / 'c'} --task {registered('translation')}"
    first = []
    for rank in (0, 1):
        stopped = iterator(set_up(line), num_shards=2, shard_id=rank)
        steps = stopped.next_epoch_itr()
        first += [next(steps), next(steps)]
    resumed = iterator(set_up(line))
    resumed.load_state_dict(stopped.state_dict())
    rest = list(resumed.next_epoch_itr())
    assert sorted(origins(first + rest)) == [(2, row) for row in range(200)]


def test_an_option_of_the_same_name_is_refused():
    @dataclass
    class Config(TranslationConfig):
        recipe: str = "cake"

    baking = register_task("baking", Config)(type("Baking", (TranslationTask,), {}))
    with pytest.raises(ValueError, match="Baking has an option `recipe`"):
        register_recipe_task("baking_mixes", baking)


def plugin(folder, base):
    (folder / "plugin").mkdir()
    (folder / "plugin/__init__.py").write_text(
        f"import fairseq_ext\nfairseq_ext.register_recipe_task('x', '{base}')"
    )
    return f"--user-dir {folder / 'plugin'}"


@pytest.mark.slow
def test_the_multilingual_task_trains_as_it_does_in_stock(root, tmp_path):
    base = "multilingual_translation"
    model = TRANSFORMER.replace("transformer", "multilingual_transformer")
    line = (
        f"fairseq-train {root}/pairs --lang-pairs de-en,fr-en {model} {OPTIMIZER} "
        f"--max-tokens 200 --max-epoch 2 --num-workers 0 "
        f"{plugin(tmp_path, base)}"
    )
    for task in ("x", base):
        run(f"{line} --task {task} --save-dir {tmp_path / task}")
    assert same_weights(tmp_path / "x", tmp_path / base)


@pytest.mark.slow
def test_a_run_begun_in_compact_order_goes_on_in_it(folder):
    """That order was once the default for these tasks, and checkpoints remain."""
    line = (
        f"fairseq-train {folder / 'a'} {plugin(folder, 'translation')} --task x "
        f"{TRANSFORMER} {OPTIMIZER} --max-tokens 200 --num-workers 0 --save-dir"
    )
    run(f"{line} {folder / 'whole'} --batch-order compact --max-epoch 1")
    run(f"{line} {folder / 'parts'} --batch-order compact --max-update 2")
    run(f"{line} {folder / 'parts'} --max-epoch 1")
    assert same_weights(folder / "whole", folder / "parts")
