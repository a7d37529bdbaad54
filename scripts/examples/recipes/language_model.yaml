# Wikipedia and captions at 70:30 by tokens.
#   fairseq-ext vocab --recipe language_model.yaml --dest language_model \
#     --task ext_language_modeling --sentencepiece 2000
tokenizer: language_model/spm.model
train:
  weight_by: tokens
  corpora:
    wiki: {text: data/wikitext2_en/train.en, weight: 70}
    captions: {text: data/multi30k_de-en/train.en, weight: 30}
valid: {text: data/wikitext2_en/valid.en}
