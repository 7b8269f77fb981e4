"""Events, payloads, errors, limits and settings: the words that every other layer shares."""
