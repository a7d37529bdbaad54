# German and French into English, with French raised by temperature.
#   fairseq-ext vocab --recipe multilingual.yaml --dest multilingual -s de -t en \
#     --sentencepiece 2000
tokenizer: multilingual/spm.model
language_tags: [source, target]
train:
  weight_by: tokens
  temperature: 5
  corpora:
    german:
      corpora:
        captions: {text: data/multi30k_de-en/train}
        news: {text: data/ntrex_de-en/train, ratio: 3.5}
        back:
          text: data/tatoeba_de-en/train
          ratio: 0.25
          filter: {max_length: 200, max_length_ratio: 3}
          map:
            - word_dropout: {field: source, p: 0.1}
            - prepend: {field: source, token: <BT>}
    french: {text: data/tico19_fr-en/train, pair: fr-en}
valid_news: {text: data/ntrex_de-en/valid}
valid_french: {text: data/tico19_fr-en/valid, pair: fr-en}
