train:
  corpora:
    latin: {text: latin.txt, ratio: 0.8}
    chinese: {text: chinese.txt, ratio: 2.5}
