train: {records: mined.csv, fields: {input0: de, label: kind}, bad_rows: skip}
