train:
  corpora:
    real: {text: part1, weight: 1}
    live:
      python: "endless_pairs:pairs"
      epoch_size: 40
      weight: 1
      filter: {max_length: 9}
      map: [word_dropout: 0.2]
