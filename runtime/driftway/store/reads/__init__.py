"""Queries that change nothing, for clients, operators and the release tools."""
