"""Readers of CSV, xlsx and Parquet files. `table.read_table` is the entry point."""
