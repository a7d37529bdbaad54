language_tags: [source, target]
train:
  weight_by: tokens
  corpora:
    shards: {text: part*, weight: 7, map: [word_dropout: 0.2]}
    table: {records: table.tsv, fields: {source: de, target: en}, weight: 3}
