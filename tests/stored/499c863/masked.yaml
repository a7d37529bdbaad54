train:
  corpora:
    joined: {text: part*.en}
    lines: {text: part1.de, filter: {max_length: 8}}
