"""The types that every other layer shares: events, payloads, errors, limits and settings."""
