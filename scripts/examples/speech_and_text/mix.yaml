# Copy this beside your data: tables with the columns `audio` and `text`, and lines.txt.
tokenizer: spm.model
train:
  corpora:
    # A batch of speech has --max-tokens frames, of which there are 100 a second.
    speech: {records: train.tsv, weight: 1, map: [speed: [0.9, 1.0, 1.1]]}
    text:
      python: speech_and_text:masked_lines
      args: {text: lines.txt}
      weight: 1
      max_tokens: 1024
valid: {records: valid.tsv}
