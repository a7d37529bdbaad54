train:
  filter: {unique: true, not_in: valid}
  corpora:
    first: {text: part0}
    mined:
      records: mined.csv
      fields: {source: de, target: en}
      where: {score: {min: 0.3}}
      bad_rows: skip
    lines: {records: "rows*.jsonl", fields: {source: de, target: en}}
    again: {text: part0, slice: {stop: 5}, ratio: 0}
valid: {records: rows1.jsonl, fields: {source: de, target: en}}
