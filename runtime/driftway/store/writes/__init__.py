"""Statements that change stored data, each with the reads that it needs. One module per subject."""
