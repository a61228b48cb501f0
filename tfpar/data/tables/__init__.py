"""Tables as a source of rows: files, DataFrames and Hugging Face datasets, all read as Arrow data."""
