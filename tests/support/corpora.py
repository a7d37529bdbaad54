"""Small corpora whose rows can be told apart, and tasks set up on them."""

import os
import pickle
import shlex
from pathlib import Path

import numpy as np
import torch
from fairseq import options, tasks, utils
from fairseq.data import Dictionary, LanguagePairDataset, indexed_dataset
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

import fairseq_ext  # noqa: F401

TAGS = ("<BT>", "<mask>", "__de__", "__en__", "__fr__")
WORDS = 60


def make_dictionary(words=WORDS, tags=TAGS):
    dictionary = Dictionary()
    for symbol in [*(f"w{n}" for n in range(words)), *tags]:
        dictionary.add_symbol(symbol)
    return dictionary


def sentences(rows, seed=0, lengths=(4, 14)):
    """Rows of ids with end-of-sentence; the first three spell the seed and the row."""
    rng = np.random.default_rng([seed, rows, *lengths])
    made = []
    for row in range(rows):
        ids = rng.integers(WORDS, size=rng.integers(*lengths, endpoint=True))
        ids[:3] = seed % WORDS, row // WORDS, row % WORDS
        made.append(torch.tensor([*(ids[:-1] + 4), 2]))
    return made


def origin(ids):
    """Return the seed and the row that a sentence spells."""
    seed, high, low = (int(i) - 4 for i in [i for i in ids if i != 1][:3])
    return seed, high * WORDS + low


def write_rows(prefix, rows, impl="mmap", vocabulary=100):
    Path(prefix).parent.mkdir(parents=True, exist_ok=True)
    builder = indexed_dataset.make_builder(f"{prefix}.bin", impl, vocabulary)
    for row in rows:
        builder.add_item(row)
    builder.finalize(f"{prefix}.idx")
    return str(prefix)


def write_pairs(folder, rows, seed=0, *, lengths=(4, 14), pair="de-en", held_out=20):
    """Write a folder as fairseq-preprocess would."""
    folder = Path(folder)
    for split, size in ("train", rows), ("valid", held_out), ("test", held_out):
        for side, language in enumerate(pair.split("-")):
            key = seed + WORDS * (side + 2 * len(split) + 20 * (split != "train"))
            write_rows(
                folder / f"{split}.{pair}.{language}", sentences(size, key, lengths)
            )
            make_dictionary().save(str(folder / f"dict.{language}.txt"))
    return folder


def write_lines(folder, rows, seed=0, *, lengths=(4, 14)):
    write_rows(folder / "train", sentences(rows, seed, lengths))
    write_rows(folder / "valid", sentences(20, seed + WORDS, lengths))
    make_dictionary().save(str(folder / "dict.txt"))
    return folder


def pair_dataset(rows, seed=0, lengths=(4, 14), **settings):
    source, target = (
        sentences(rows, seed, lengths),
        sentences(rows, seed + WORDS, lengths),
    )
    sizes = [[len(row) for row in side] for side in (source, target)]
    dictionary = make_dictionary()
    return LanguagePairDataset(
        source, sizes[0], dictionary, target, sizes[1], dictionary, **settings
    )


def write_recipe(folder, text, name="mix.yaml"):
    path = Path(folder) / name
    path.write_text(text, encoding="utf-8")
    return path


_configs = {}


def config(line):
    """Return fairseq-train's settings for these arguments.

    hydra takes most of a second for that, so lines that differ only in their data and
    recipe share the work.
    """
    argv = shlex.split(line if "--arch" in line else f"{line} --arch lstm")
    args = options.parse_args_and_arch(options.get_training_parser(), argv)
    paths = {k: v for k, v in vars(args).items() if v and k in ("data", "recipe")}
    key = repr({**vars(args), **dict.fromkeys(paths, "a path")})
    if key not in _configs:
        _configs[key] = pickle.dumps(convert_namespace_to_omegaconf(args))
    cfg = pickle.loads(_configs[key])
    for name, path in paths.items():
        setattr(cfg.task, name, path)
    if "--save-dir" not in argv and Path("pyproject.toml").exists():
        # Or all tests that run in the checkout would write to one journal there.
        cfg.checkpoint.save_dir = f"{os.environ['FAIRSEQ_EXT_CACHE']}-checkpoints"
    return cfg


def set_up(line):
    """Return the task that fairseq-train would set up from these arguments."""
    return tasks.setup_task(config(line).task)


def iterator(task, split="train", *, max_tokens=200, **arguments):
    """Return the iterator that the trainer would ask for."""
    if split not in task.datasets:
        task.load_dataset(split, combine=split == "train")
    is_training = split == "train"
    limit = utils.resolve_max_positions(
        task.max_positions(), max_tokens if is_training else None
    )
    defaults = {
        "max_positions": limit,
        "ignore_invalid_inputs": is_training,
        "required_batch_size_multiple": 8,
    }
    return task.get_batch_iterator(
        task.dataset(split), max_tokens=max_tokens, **{**defaults, **arguments}
    )


def batches(task, split="train", **arguments):
    return list(
        iterator(task, split, **arguments).next_epoch_itr(shuffle=split == "train")
    )


def origins(found):
    return [origin(row) for batch in found if batch for row in batch["target"].tolist()]


def assert_same(ours, stock, ignore=("corpus",)):
    """Compare batches: keys, types and every element."""
    if isinstance(stock, dict):
        assert set(ours) - set(ignore) == set(stock) - set(ignore)
        for key in set(stock) - set(ignore):
            assert_same(ours[key], stock[key], ignore)
    elif isinstance(stock, list):
        assert len(ours) == len(stock)
        for pair in zip(ours, stock, strict=True):
            assert_same(*pair, ignore)
    elif isinstance(stock, torch.Tensor):
        assert ours.dtype == stock.dtype
        assert ours.is_contiguous()
        assert torch.equal(ours, stock)
    else:
        assert ours == stock
