train:
  corpora:
    words:
      text: part0
      filter: {min_length: 4}
      map: [word_dropout: 0.2, word_shuffle, word_mask: 0.1]
    joined:
      text: part1
      slice: {start: 2}
      filter: {max_length: 10}
      map: [join: {p: 0.4, rows: [2, 3]}, span_mask: 0.3]
    inner:
      map: [word_dropout: 0.2]
      corpora:
        table: {records: table.tsv, fields: {source: de, target: en}, ratio: 0.5}
        held: {text: held, map: [join: 0.5], ratio: 0.75}
