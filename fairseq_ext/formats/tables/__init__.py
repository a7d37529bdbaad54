"""CSV, TSV, JSON, Parquet and TMX, each read once into an Arrow file."""
