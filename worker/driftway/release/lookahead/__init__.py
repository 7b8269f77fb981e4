"""Looking ahead: drive waiting runs forward in memory, to find what replay alone cannot see."""
