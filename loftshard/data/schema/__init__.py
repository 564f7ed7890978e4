"""Rows to records: what each column means."""
