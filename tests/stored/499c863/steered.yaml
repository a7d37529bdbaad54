train:
  schedule_by: updates
  corpora:
    first: {text: part0, weight: {0: 3, 9: 1, 14: 0}}
    inner:
      weight: 1
      weight_by: tokens
      temperature: {0: 1, 5: 5}
      corpora:
        second: {text: part1, filter: {max_length: 9}}
        table: {records: table.tsv, fields: {source: de, target: en}}
