tokenizer: pieces/spm.model
train:
  corpora:
    sampled: {text: part0, sampling: {alpha: 0.1, variants: 2}}
    older: {records: rows0.jsonl, fields: {source: de, target: en}}
