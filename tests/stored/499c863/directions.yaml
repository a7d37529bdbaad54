language_tags: [target]
train:
  corpora:
    both: {text: part0, pairs: [de-en, en-de], temperature: 5, weight: 3}
    back: {text: part1, pair: en-de, filter: {unique: true}, weight: 1}
