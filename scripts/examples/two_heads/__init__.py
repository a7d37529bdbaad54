"""One encoder with two heads: one sorts texts into classes, and one scores them.

fairseq-train DATA --user-dir scripts/examples/two_heads --task two_heads \
    --criterion two_heads --arch roberta --corpus-metrics --find-unused-parameters

DATA holds dict.txt, and for train and valid: SPLIT.classes.tsv and SPLIT.scores.tsv,
each with the columns `text` and `label`.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from fairseq.criterions import FairseqCriterion, register_criterion
from fairseq.dataclass import FairseqDataclass
from fairseq.logging import metrics
from fairseq.tasks import FairseqTask, register_task
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

import fairseq_ext as fx


@dataclass
class TwoHeadsConfig(FairseqDataclass):
    data: str = field(default="", metadata={"help": "the data folder"})
    num_classes: int = field(default=2, metadata={"help": "labels count from 0"})


def collate(samples: list[Any], head: str, dtype: torch.dtype, pad: int) -> Any:
    texts = [sample["text"] for sample in samples]
    return {
        "head": head,
        "tokens": pad_sequence(texts, batch_first=True, padding_value=pad),
        "labels": torch.tensor([float(s["label"]) for s in samples]).to(dtype),
    }


@register_task("two_heads_alone", dataclass=TwoHeadsConfig)
class TwoHeads(FairseqTask):
    def __init__(self, cfg: TwoHeadsConfig) -> None:
        super().__init__(cfg)
        self.dictionary = self.load_dictionary(f"{cfg.data}/dict.txt")

    source_dictionary = target_dictionary = property(lambda self: self.dictionary)

    def max_positions(self) -> int:
        return 512

    def build_model(self, *args: Any, **kwargs: Any) -> Any:
        model = super().build_model(*args, **kwargs)
        model.register_classification_head("classes", self.cfg.num_classes)
        model.register_classification_head("scores", 1)
        return model

    def load_dataset(self, split: str, **kwargs: Any) -> None:
        corpora = {}
        for head, dtype in ("classes", torch.long), ("scores", torch.float):
            rows = fx.RecordDataset(f"{self.cfg.data}/{split}.{head}.tsv")
            rows = rows.map(self.encode, "text", lengths="measure")
            options = head, dtype, self.dictionary.pad()
            corpora[head] = rows.collate(collate, fn_args=options)
        if split != "train":
            self.datasets[split] = fx.ConcatDataset(corpora, one_corpus_batches=True)
            return
        self.datasets[split] = fx.MixedDataset(
            corpora,
            {"classes": 1, "scores": {0: 3, 20: 1}},
            schedule_by="updates",
            one_corpus_batches=True,
        )

    def encode(self, text: str) -> torch.Tensor:
        return self.dictionary.encode_line(f"<s> {text}", add_if_not_exist=False).long()


@register_criterion("two_heads")
class TwoHeadsLoss(FairseqCriterion):
    def forward(self, model: Any, sample: Any, reduce: bool = True) -> Any:
        head, labels = sample["head"], sample["labels"]
        output, _ = model(sample["tokens"], classification_head_name=head)
        if head == "classes":
            loss = functional.cross_entropy(output.float(), labels, reduction="sum")
        else:
            loss = (output.float().view(-1) - labels).square().sum()
        rows = len(labels)
        return loss, rows, {"loss": loss.data, "ntokens": rows, "nsentences": rows}

    @staticmethod
    def reduce_metrics(logging_outputs: list[Any]) -> None:
        loss, rows = (
            sum(log[k] for log in logging_outputs) for k in ("loss", "ntokens")
        )
        metrics.log_scalar("loss", loss / rows / math.log(2), rows, round=3)

    @staticmethod
    def logging_outputs_can_be_summed() -> bool:
        return True


fx.register_recipe_task("two_heads", TwoHeads)
