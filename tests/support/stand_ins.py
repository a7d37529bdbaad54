"""Tiny models in the layouts of released ones, trained by fairseq's own tasks."""

import itertools
import random
import re
import shutil

import sentencepiece
import torch
from fairseq.data import Dictionary

from support.commands import OPTIMIZER, run
from support.corpora import write_rows

WORDS = {
    "de": ["Hund Katze Vogel Pferd", "läuft singt spielt isst", "hier dort oft gern"],
    "en": ["dog cat bird horse", "runs sings plays eats", "here there often gladly"],
    "fr": ["chien chat coq cheval", "court chante joue mange", "ici loin souvent bien"],
    "nl": ["hond kat merel paard", "loopt zingt speelt eet", "nu daar vaak graag"],
}
MODEL = (
    "--encoder-layers 1 --decoder-layers 1 --encoder-embed-dim 32 "
    "--decoder-embed-dim 32 --encoder-ffn-embed-dim 48 --decoder-ffn-embed-dim 48 "
    "--encoder-attention-heads 2 --decoder-attention-heads 2 --share-all-embeddings "
    "--encoder-normalize-before --decoder-normalize-before --dropout 0 "
    "--max-source-positions 64 --max-target-positions 64"
)
AS_BART = (
    " --arch transformer --layernorm-embedding --encoder-learned-pos "
    "--decoder-learned-pos --activation-fn gelu"
)
LANGS = "de,en,fr"
#: For each layout: the architecture, and the stock task's flags for some directions.
STOCK = {
    "m2m": (
        "transformer",
        "--task translation_multi_simple_epoch --encoder-langtok src "
        "--decoder-langtok --lang-pairs {pairs}",
    ),
    "mbart": (
        "mbart_base",
        "--task translation_from_pretrained_bart -s {source} -t {target}",
    ),
}


def stock_task(layout, pairs, langs=LANGS):
    source, target = pairs.split(",")[0].split("-")
    flags = STOCK[layout][1].format(pairs=pairs, source=source, target=target)
    return f"{flags} --langs {langs}"


def sentences(language, split):
    """The same meanings in every language."""
    rng = random.Random(split)
    words = [part.split() for part in WORDS[language]]
    return [
        " ".join(rng.choice(part) for part in [*words, *words[: rng.randrange(3)]])
        for _ in range(300 if split == "train" else 10)
    ]


def write_release(folder, size=None):
    """Write text, `spm.model`, `dict.txt` of ``size`` ids, and stock's `bin`."""
    folder.mkdir(exist_ok=True)
    for language, split in itertools.product(WORDS, ("train", "valid")):
        text = "".join(f"{line}\n" for line in sentences(language, split))
        (folder / f"{split}.{language}").write_text(text)
    sentencepiece.SentencePieceTrainer.train(
        input=[folder / f"train.{language}" for language in WORDS],
        model_prefix=folder / "spm",
        model_type="word",
        vocab_size=51,
        minloglevel=2,
    )
    pieces = sentencepiece.SentencePieceProcessor(str(folder / "spm.model"))
    symbols = [pieces.id_to_piece(n) for n in range(3, len(pieces))]
    # The pieces come last, so that their ids are as large as a released model's.
    unused = [f"u{n}" for n in range((size or 60) - 4 - len(symbols))]
    (folder / "dict.txt").write_text("".join(f"{s} 1\n" for s in unused + symbols))
    dictionary = Dictionary.load(str(folder / "dict.txt"))
    for language, split in itertools.product(LANGS.split(","), ("train", "valid")):
        rows = [
            dictionary.encode_line(" ".join(cut), add_if_not_exist=False)
            for cut in pieces.encode(sentences(language, split), out_type=str)
        ]
        for other in {"de", "fr"} if language == "en" else {"en"}:
            for pair in (f"{language}-{other}", f"{other}-{language}"):
                prefix = folder / f"bin/{split}.{pair}.{language}"
                write_rows(prefix, rows, vocabulary=len(dictionary))
        shutil.copy(folder / "dict.txt", folder / f"bin/dict.{language}.txt")
    return folder


def train_stock(folder, layout, flags, *, pairs="de-en,en-de,en-fr", langs=LANGS):
    """Train on `bin`, and return what was printed."""
    return run(
        f"fairseq-train {folder / 'bin'} {stock_task(layout, pairs, langs)} "
        f"--arch {STOCK[layout][0]} {MODEL} {OPTIMIZER} --max-tokens 700 "
        f"--num-workers 0 {flags}"
    )


def release(folder, layout, flags="--max-update 100", size=None, **options):
    """Make a folder as it might be downloaded, with `checkpoint.pt`."""
    if not (folder / "bin").exists():
        write_release(folder, size)
    flags += f" --disable-validation --save-interval 999 --save-dir {folder / 'saved'}"
    # From BART's small initial weights, so tiny a model is slow to use its source.
    train_stock(folder, layout, flags + AS_BART * (layout == "mbart"), **options)
    state = torch.load(folder / "saved/checkpoint_last.pt")
    state["cfg"]["model"].arch = state["cfg"]["model"]._name = STOCK[layout][0]
    torch.save(state, folder / "checkpoint.pt")
    shutil.rmtree(folder / "saved")
    return folder


def printed(output, kind="D"):
    """Return the lines of one kind that a decoder printed, in the input's order."""
    lines = re.findall(rf"^{kind}-(\d+)\t(?:\S+\t)?(.*)", output, re.M)
    return [text for _, text in sorted(lines, key=lambda line: int(line[0]))]
