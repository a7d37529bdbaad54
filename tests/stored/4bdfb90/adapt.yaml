tokenizer: pieces/spm.model
language_tags: [target]
train:
  adapt: {toward: valid, every: 6, rows: 4}
  corpora:
    first: {text: part0}
    second: {text: part1}
    table: {records: table.tsv, fields: {source: de, target: en}}
valid: {text: part0, slice: {stop: 8}}
