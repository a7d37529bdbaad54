language_tags: [source, target]
train:
  weight_by: tokens
  filter: {max_length: 10}
  corpora:
    shards:
      text: part*
      weight: {1: 5, 3: 2}
      slice: {start: 3}
      filter: {max_length_ratio: 2}
      map: [truncate: {max_length: 7}]
    by_rows:
      weight: 3
      weight_by: rows
      temperature: 2
      map: [prepend: w0]
      corpora:
        table: {records: table.tsv, fields: {source: de, target: en}}
        by_ratio:
          corpora:
            lines: {records: "rows*.jsonl", fields: {source: de, target: en}, ratio: 1.5}
            half: {text: part0, slice: {stop: 0.5, shuffle: true}, ratio: 0.7}
    sliced_mix:
      weight: 1
      slice: {start: 4, stop: 30}
      corpora:
        held: {text: held}
        second: {text: part1}
