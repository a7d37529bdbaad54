train:
  weight_by: tokens
  corpora:
    shards: {text: part*.en, weight: 7, map: [word_shuffle]}
    table: {records: table.tsv, fields: {source: en}, weight: 3}
