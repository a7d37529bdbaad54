train:
  weight_by: tokens
  corpora:
    plain: {text: part0.en, weight: 1}
    answers: {records: table.tsv, fields: {prompt: de, response: en}, weight: 2}
