tokenizer: letters/spm.model
train:
  text: letters/train
  augment: [upper_case: 0.2, title_case: 0.2, typos: {p: 0.4, words: 0.5}]
