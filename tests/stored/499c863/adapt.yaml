tokenizer: pieces/spm.model
language_tags: [target]
train:
  adapt: {toward: valid, every: 6, rows: 4}
  preprocess: ["renaming:without_sevens"]
  corpora:
    first: {text: part0}
    second: {text: part1}
    table: {records: table.tsv, fields: {source: de, target: en}}
valid: {text: held, preprocess: ["renaming:without_sevens"]}
