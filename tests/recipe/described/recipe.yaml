version: 1
tokenizer: {sentencepiece: a.model, moses: de}
language_tags: [source, target]
train:
  schedule_by: epochs
  sampling: {}
  preprocess: ["m:f"]
  encoding: latin-1
  pair: [pt-BR, en]
  weight_by: rows
  max_passes: 2.0
  epoch_size: 1e3
  adapt: {toward: valid, rate: 0.1}
  filter: {}
  slice: {}
  corpora:
    inner:
      weight: {1: 3.0, 5: 0}
      temperature: 1.0
      corpora:
        a: {text: [a, b], preprocess: [], map: [], slice: {start: -5, stop: 0.9, shuffle: false, seed: 1}}
        b: {binarized: b, remap: false, split: train, filter: {unique: false, min_length: {source: 0}, max_length: 5, max_length_ratio: 2.0, not_in: valid, python: "m:g"}}
    r:
      weight: 1
      records: t.csv
      fields: {source: a, label: [1, x]}
      labels: [a, b]
      header: true
      format: csv
      delimiter: ";"
      decimal: ","
      quoting: false
      skip_lines: 0
      where: {a: [x, y], 2: {min: 1}, c: null, d: {not: z}}
      bad_rows: error
      documents: true
      tokenizer: {source: space, target: {gpt2: [a, b]}}
    s: {weight: 0, synthetic: {length: [2, 5], kind: copy, seed: 1, rows: 4}}
    t: {weight: 2, task: x, label_dir: y, remap: true}
    p:
      weight: 1
      python: "m:rows"
      args: {b: [1, 2.0], a: null}
      map:
        - swap
        - prepend: <BT>
        - append: {token: [a, b], after_eos: false, field: target}
        - truncate: 5
        - word_dropout: 0
        - word_mask: {p: 1.0, token: <m>}
        - word_shuffle
        - word_shuffle: {max_distance: 3}
        - python: "m:h"
        - python: {function: "m:h", args: , lengths: same, batched: false, seed: 0, field: source, output: o}
valid: {text: v, ratio: 1, tokenizer: x.model}
test: {python: "a:b", args: }
