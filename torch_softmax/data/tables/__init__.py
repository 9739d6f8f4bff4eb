"""Readers of tables: delimited text, Parquet and data frames."""
