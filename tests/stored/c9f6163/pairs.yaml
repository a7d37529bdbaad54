language_tags: [target]
train:
  weight_by: tokens
  corpora:
    shards:
      text: part*
      weight: {1: 5, 2: 3}
      filter: {max_length_ratio: 2}
      map: [word_dropout: 0.2, word_shuffle]
    inner:
      weight: 2
      map: [word_mask: 0.1]
      corpora:
        table: {records: table.tsv, fields: {source: de, target: en}, ratio: 0.7}
        lines: {records: "rows*.jsonl", fields: {source: de, target: en}, ratio: 1.5}
        first: {text: part0, slice: {stop: 0.5, shuffle: true}, map: [swap]}
