tokenizer: letters/spm.model
train:
  corpora:
    clean: {text: letters/train}
    rare: {text: letters/train, augment: [upper_case: 0.5], ratio: 0.25}
