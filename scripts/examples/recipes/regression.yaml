# The quality of a translation, as a score. Train with --regression-target.
#   fairseq-ext vocab --recipe regression.yaml --dest regression \
#     --task ext_sentence_prediction --sentencepiece 2000
tokenizer: regression/spm.model
train: &scores
  records: data/mlqe_en-de/train.tsv
  fields: {input0: original, input1: translation, label: z_mean}
valid:
  <<: *scores
  records: data/mlqe_en-de/valid.tsv
