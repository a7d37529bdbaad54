train: {records: documents.jsonl, fields: {source: text}}
