# Three German-English corpora, mixed by passes per epoch.
#   fairseq-ext vocab --recipe ratios.yaml --dest ratios -s de -t en --sentencepiece 2000
tokenizer: ratios/spm.model
train:
  corpora:
    captions: {text: data/multi30k_de-en/train}
    news: {text: data/ntrex_de-en/train, ratio: 3.5}
    everyday:
      text: data/tatoeba_de-en/train
      ratio: 0.25
      map:
        - word_dropout: {field: source, p: 0.1}
        - prepend: {field: source, token: <BT>}
valid: {text: data/multi30k_de-en/valid}
test: {text: data/multi30k_de-en/test}
