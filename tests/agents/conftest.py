def pytest_ignore_collect(config):
    """Every test here is long, and importing the libraries only to skip them takes seconds."""
    return config.option.markexpr == "not long" or None
