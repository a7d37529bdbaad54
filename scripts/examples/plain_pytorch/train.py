"""Train a plain PyTorch model on a recipe, under torchrun. See docs/pytorch.md."""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

# Torch would import this module later, and it would then hold the process group for
# good. Gloo's threads would outlive Python, and could abort a run that has finished.
import torch.distributed.nn
from fairseq.data import Dictionary
from torch import nn

import fairseq_ext as fx


class Translator(nn.Module):
    """One GRU reads the source, and a second writes the target from its last state."""

    def __init__(self, source_words: int, target_words: int, width: int = 64) -> None:
        super().__init__()
        self.source_embedding = nn.Embedding(source_words, width)
        self.target_embedding = nn.Embedding(target_words, width)
        self.encoder = nn.GRU(width, width, batch_first=True)
        self.decoder = nn.GRU(width, width, batch_first=True)
        self.output = nn.Linear(width, target_words)

    def forward(self, source: torch.Tensor, previous: torch.Tensor) -> torch.Tensor:
        _, state = self.encoder(self.source_embedding(source))
        outputs, _ = self.decoder(self.target_embedding(previous), state)
        return self.output(outputs)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("data", help="the folder with the dictionaries")
    parser.add_argument("-s", "--source-lang", default="de")
    parser.add_argument("-t", "--target-lang", default="en")
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--max-tokens", type=int, default=500)
    parser.add_argument("--save-every", type=int, default=20, metavar="UPDATES")
    return parser.parse_args()


def save(state: dict[str, Any], path: Path) -> None:
    """Write beside the checkpoint and then rename, so that a kill cannot damage it."""
    partial = path.with_suffix(".partial")
    torch.save(state, partial)
    os.replace(partial, path)


def train(args: argparse.Namespace) -> None:
    rank, world_size = dist.get_rank(), dist.get_world_size()

    mix = fx.open_recipe(
        args.recipe,
        "train",
        data=args.data,
        source_lang=args.source_lang,
        target_lang=args.target_lang,
    )
    loader = fx.BatchLoader(
        mix, max_tokens=args.max_tokens, seed=1, rank=rank, world_size=world_size
    )

    source_words, target_words = (
        Dictionary.load(f"{args.data}/dict.{language}.txt")
        for language in (args.source_lang, args.target_lang)
    )
    torch.manual_seed(1)
    model = Translator(len(source_words), len(target_words))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    criterion = nn.CrossEntropyLoss(ignore_index=target_words.pad(), reduction="sum")

    # `rows` counts, for each epoch, the rows that all ranks trained from each corpus.
    corpora, updates, rows = len(mix.corpus_names), 0, {}
    if args.checkpoint.exists():
        state = torch.load(args.checkpoint, weights_only=True)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        loader.load_state_dict(state["loader"])
        updates, rows = state["updates"], state["rows"]
        if rank == 0:
            print(f"resuming after update {updates}, on {world_size} ranks", flush=True)
    parallel = nn.parallel.DistributedDataParallel(model)

    while (epoch := loader.epoch) <= args.epochs:
        for batch in loader:
            inputs = batch["net_input"]
            scores = parallel(inputs["src_tokens"], inputs["prev_output_tokens"])
            loss = criterion(scores.transpose(1, 2), batch["target"])

            # Batches differ in size, so the loss is divided by all ranks' tokens.
            tokens = torch.tensor(batch["ntokens"])
            counts = batch["corpus"].bincount(minlength=corpora)
            dist.all_reduce(tokens)
            dist.all_reduce(counts)
            optimizer.zero_grad()
            (loss * world_size / tokens).backward()  # DDP averages over the ranks.
            optimizer.step()
            updates, rows[epoch] = updates + 1, rows.get(epoch, 0) + counts

            if updates % args.save_every == 0 and rank == 0:
                state = {
                    "model": model.state_dict(),
                    "optimizer": optimizer.state_dict(),
                    "loader": loader.state_dict(),
                    "updates": updates,
                    "rows": rows,
                }
                save(state, args.checkpoint)
                mean = loss.item() / batch["ntokens"]
                print(f"update {updates}: loss {mean:.2f}, saved", flush=True)

    if rank == 0:
        for epoch, counts in rows.items():
            named = zip(mix.corpus_names, counts.tolist(), strict=True)
            print(f"epoch {epoch}:", ", ".join(f"{name} {n}" for name, n in named))


def main() -> None:
    args = parse_args()
    dist.init_process_group("gloo")
    train(args)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
