# 77 banking intents, with a tenth of one table held out.
#   fairseq-ext vocab --recipe classifier.yaml --dest classifier \
#     --task ext_sentence_prediction --sentencepiece 1000
tokenizer: classifier/spm.model
train: &table
  records: data/banking77/test.csv
  fields: {input0: text, label: category}
  slice: {stop: 0.9, shuffle: true}
valid:
  <<: *table
  slice: {start: 0.9, shuffle: true}
