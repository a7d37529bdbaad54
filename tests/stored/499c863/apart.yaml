train:
  corpora:
    first: {text: part0, ratio: 0.7}
    second: {text: part1, ratio: 1.5}
