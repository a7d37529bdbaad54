train:
  corpora:
    repeated: {text: part0, map: [word_dropout: 0.3], ratio: 3}
