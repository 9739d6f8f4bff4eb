"""Readers of dense and sparse arrays, in memory and in files."""
