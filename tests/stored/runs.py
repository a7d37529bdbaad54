"""The runs whose positions and batches the releases' folders hold.

They are driven through public names and fairseq's own hooks alone, so the same code
runs on a release, in record.py, and on today's package, in the tests. Paths are
relative to a copy of the release's folder.
"""

import hashlib
import itertools
import pickle

import torch
from fairseq import checkpoint_utils, tasks
from fairseq.data import Dictionary
from fairseq.trainer import Trainer

import fairseq_ext as fx
from support.corpora import config, iterator, set_up

_TRANSLATION = "--task ext_translation -s de -t en"
_BLOCKS = "--tokens-per-sample 16 --sample-break-mode"
#: For each recipe, the data folder and the flags. A release has some of the recipes.
RUNS = {
    "tokens": f". {_TRANSLATION}",
    "steered": f". {_TRANSLATION}",
    "apart": f". {_TRANSLATION} --one-corpus-batches",
    "cleaned": f". {_TRANSLATION}",
    "nested": f". {_TRANSLATION}",
    "directions": f". {_TRANSLATION}",
    "noise": f". {_TRANSLATION}",
    "noise_at_ratio_3": f". {_TRANSLATION}",
    "augment": f"letters {_TRANSLATION}",
    "augment_at_a_quarter": f"letters {_TRANSLATION}",
    "stream": f". {_TRANSLATION}",
    "prompts": ". --task ext_language_modeling --arch lstm_lm --tokens-per-sample 16",
    "sampled": f"pieces {_TRANSLATION}",
    "adapt": f"pieces {_TRANSLATION}",
    "documents": (
        f". --task ext_language_modeling --arch lstm_lm {_BLOCKS} complete_doc"
    ),
    "classes": ". --task ext_sentence_prediction --arch roberta --num-classes 2",
    "masked": f". --task ext_masked_lm --arch roberta {_BLOCKS} complete",
    "speech": "audio --task ext_audio_pretraining --arch wav2vec2",
}
#: The run that wrote checkpoint_last.pt, after 8 updates. Its next decision is at 12.
TRAINING = (
    f"{RUNS['adapt']} --recipe adapt.yaml --arch lstm --encoder-embed-dim 4 "
    "--decoder-embed-dim 4 --decoder-out-embed-dim 4 --max-tokens 64 --optimizer adam "
    "--lr 0.01 --cpu --num-workers 0 --save-dir pieces --no-epoch-checkpoints"
)
_SENTENCE = "w12 w7 w45"


def fingerprint(batch):
    """Return a short hash of a batch's rows. Rows of one length come in any order."""
    if not batch:
        return "empty"
    inputs = batch["net_input"]
    source = inputs["src_tokens" if "src_tokens" in inputs else "source"]
    columns = [source, batch.get("target", source), batch.get("corpus", batch["id"])]
    rows = sorted(zip(*(c.tolist() for c in (batch["id"], *columns)), strict=True))
    return hashlib.sha256(repr(rows).encode()).hexdigest()[:8]


def _unmasked(batch):
    """Undo a masked LM's noise, which is fairseq's and differs among its versions."""
    if batch:
        source, target = batch["net_input"]["src_tokens"], batch["target"]
        batch["net_input"]["src_tokens"] = torch.where(target == 1, source, target)
        del batch["target"]
    return batch


def _endless(epochs):
    while True:
        yield from epochs.next_epoch_itr()


def start(run, ranks, state=None, flags=""):
    """Return the last rank's iterator."""
    task = set_up(f"{RUNS[run]} --recipe {run}.yaml {flags}")
    # The limit recorded on fairseq 0.12.2. On git main, masked LM's would be 16.
    limit = {"max_positions": 64} if run == "masked" else {}
    epochs = iterator(
        task,
        max_tokens=1200 if run == "speech" else 64,
        epoch=state["epoch"] if state else 1,
        num_shards=ranks,
        shard_id=ranks - 1,
        **limit,
    )
    if state:
        epochs.load_state_dict(state)
    return epochs


def play(run, steps, ranks, state=None):
    """Return the last rank's next batches, and its position after them."""
    epochs = start(run, ranks, state)
    batches = itertools.islice(_endless(epochs), steps)
    found = [fingerprint(_unmasked(b) if run == "masked" else b) for b in batches]
    return found, epochs.state_dict()


def resume_training():
    """Resume the checkpoint as fairseq-train does, and train to the next decision."""
    cfg = config(TRAINING)
    task = tasks.setup_task(cfg.task)
    model, criterion = task.build_model(cfg.model), task.build_criterion(cfg.criterion)
    trainer = Trainer(cfg, task, model, criterion)
    _, epochs = checkpoint_utils.load_checkpoint(cfg.checkpoint, trainer)
    found = []
    for batch in itertools.islice(_endless(epochs), 12 - trainer.get_num_updates()):
        found.append(fingerprint(batch))
        trainer.train_step([batch])
    return found


def encode_with_checkpoint():
    """Return the ids that the checkpoint alone makes of a sentence, and its text."""
    _, cfg, task = checkpoint_utils.load_model_ensemble_and_task(
        ["pieces/checkpoint_last.pt"]
    )
    bpe = task.build_bpe(cfg.bpe)
    pieces = bpe.encode(_SENTENCE)
    ids = task.source_dictionary.encode_line(pieces, add_if_not_exist=False).long()
    rows = task.build_dataset_for_inference([ids], [len(ids)])
    return [rows[0]["source"].tolist(), bpe.decode(pieces)]


def _pairs(prefix, words):
    sides = {"source": f"{prefix}.de", "target": f"{prefix}.en"}
    return fx.ZipDataset({k: fx.TextDataset(path, words) for k, path in sides.items()})


def loader_batches():
    """Return two epochs of ``BatchLoader``, for each of several settings."""
    words = Dictionary.load("dict.en.txt")
    dropout = fx.transforms.WordDropout(0.2, fx.transforms.Words(words))
    mix = fx.MixedDataset(
        {"a": _pairs("part0", words).map(dropout), "b": _pairs("part1", words)},
        weights={"a": 3, "b": 1},
        weight_by="tokens",
        epoch_size=50,
    ).collate(fx.TranslationCollator(words))
    subset = fx.SubsetDataset(range(500), indices=range(0, 500, 3))
    stream = fx.StreamDataset(lambda: range(40))
    loaders = {
        "in order": fx.BatchLoader(mix, batch_size=8),
        "shuffled": fx.BatchLoader(mix, batch_size=8, seed=1, drop_last=True),
        "by tokens": fx.BatchLoader(mix, max_tokens=64),
        "bucketed": fx.BatchLoader(mix, max_tokens=64, batch_size=7, seed=2),
        "sliced": fx.BatchLoader(mix, batch_size=8, seed=3).slice(5, 30),
        "pickled": fx.BatchLoader(
            pickle.loads(pickle.dumps(subset)), batch_size=64, seed=4
        ),
        "stream": fx.BatchLoader(stream, batch_size=16, seed=5, shuffle_buffer=8),
    }
    return {
        name: list(map(_described, itertools.chain(loader, loader)))
        for name, loader in loaders.items()
    }


def _described(batch):
    return fingerprint(batch) if isinstance(batch, dict) else str(batch.tolist())


def _mix(**options):
    words = Dictionary.load("dict.en.txt")
    corpora = {"a": _pairs("part0", words), "b": _pairs("part1", words)}
    return fx.MixedDataset(corpora, **options).collate(fx.TranslationCollator(words))


#: For each ``BatchLoader`` whose position is stored, what makes its data and settings.
LOADERS = {
    "a sequence": lambda: (range(70), {"batch_size": 4}),
    "by tokens": lambda: (
        _mix(weights={"a": 3, "b": 1}, weight_by="tokens"),
        {"max_tokens": 48},
    ),
    "steered": lambda: (
        _mix(weights={"a": {0: 3, 5: 1, 9: 0}, "b": 1}, schedule_by="updates"),
        {"max_tokens": 48, "update_freq": 2},
    ),
    "a stream": lambda: (
        fx.StreamDataset(lambda: range(70)),
        {"batch_size": 4, "shuffle_buffer": 8},
    ),
}


def play_loader(name, steps, ranks, state=None):
    """Return the next batches of the last rank's loader, and its position then."""
    dataset, settings = LOADERS[name]()
    loader = fx.BatchLoader(
        dataset, seed=1, rank=ranks - 1, world_size=ranks, **settings
    )
    if state:
        loader.load_state_dict(state)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    return list(map(_described, itertools.islice(batches, steps))), loader.state_dict()
