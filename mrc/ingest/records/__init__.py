"""Second stage: JSON, CSV and Parquet as batches of records, and their values as numbers, times, hashes and chats."""
