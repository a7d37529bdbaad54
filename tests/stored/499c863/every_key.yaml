# Every key and choice that the release reads. It is parsed, and never opened.
version: 1
tokenizer: space
language_tags: [source, target]
train:
  weight_by: tokens
  schedule_by: updates
  max_passes: 4
  epoch_size: 100
  pair: de-en
  tokenizer: {sentencepiece: pieces/spm.model, keep_unk: false}
  encoding: utf-8
  preprocess: ["html:unescape"]
  filter: {unique: source, not_in: [valid, test]}
  corpora:
    adapted:
      weight: {0: 3, 10: 1}
      weight_by: rows
      temperature: 5
      adapt: {toward: valid, every: 10, rate: 0.5, rows: 8, floor: 0.02}
      sampling: {alpha: 0.1, variants: 2}
      corpora:
        text: {text: [part0, part1], sampling: {alpha: 0.2}, encoding: latin-1}
        records:
          records: mined.csv
          fields: {source: de, target: 1}
          labels: [a, b]
          header: true
          format: csv
          delimiter: ","
          decimal: "."
          quoting: true
          skip_lines: 0
          documents: false
          bad_rows: skip
          where: {score: {min: 0, max: 1}, kind: {not: [c, null]}, de: w1}
          tokenizer: pieces/spm.model
          sampling: {variants: 2}
          encoding: utf-8
          preprocess: ["html:unescape"]
    ratios:
      weight: 1
      schedule_by: epochs
      corpora:
        binarized: {binarized: bin, split: valid, remap: true, ratio: 0.5}
        task: {task: audio, split: train, label_dir: audio, remap: true}
        python: {python: "json:loads", args: {s: "[]"}, tokenizer: space, epoch_size: 5}
        copy: {synthetic: {rows: 5, length: [2, 4], kind: copy, seed: 1}}
        reverse: {synthetic: {length: 3, kind: reverse}, epoch_size: 5}
        random: {synthetic: {rows: 5, length: 3, kind: random}}
        directions: {text: "data/{pair}/train", pairs: [de-en, en-de]}
        augmented:
          text: part0
          variants: 2
          augment:
            - upper_case: {p: 0.1, field: source, language: tr}
            - title_case: 0.1
            - lower_case: 0.1
            - strip_punctuation: 0.1
            - typos: {p: 0.1, words: 0.2}
            - python: {function: "copy:copy", p: 0.1}
        changed:
          text: part0
          pair: [pt-BR, en]
          preprocess: ["html:unescape"]
          slice: {start: 1, stop: 0.5, shuffle: true, seed: 2}
          filter:
            min_length: 1
            max_length: {source: 50}
            max_length_ratio: 2
            unique: true
            python: "operator:truth"
          map:
            - prepend: {token: <BT>, field: source}
            - append: {token: [<BT>], field: [source, target], after_eos: true}
            - truncate: {max_length: 9, field: source}
            - word_dropout: {p: 0.1, field: source}
            - word_mask: {p: 0.1, field: source, token: <mask>}
            - word_shuffle: {max_distance: 2, field: source}
            - swap
            - join: {p: 0.1, rows: [2, 3]}
            - span_mask: {p: 0.3, length: 2, token: <mask>, field: source}
            - python: {function: "copy:copy", field: source, output: source, args: {}}
            - python: {function: "copy:copy", lengths: same, batched: true, seed: 1}
            - python: {function: "copy:copy", lengths: at_most}
            - python: {function: "copy:copy", lengths: measure}
            - python: {function: "copy:copy", lengths: "copy:copy"}
valid: {records: table.tsv, fields: {source: de, target: en}, labels: x.txt, bad_rows: error}
valid_bpe: {text: part0, tokenizer: {bpe: codes, moses: true}}
valid_moses:
  text: part0
  tokenizer: {moses: {language: de, escape: false, split_dashes: false}}
valid_gpt2: {text: part0, tokenizer: {gpt2: [encoder.json, vocab.bpe]}}
test: {text: part0, tokenizer: {source: {delimiter: "|"}, target: {python: "shlex:split"}}}
