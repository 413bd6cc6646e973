"""Bytes, file formats and atomic writes."""
