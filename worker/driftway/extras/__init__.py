"""A payload codec and an interceptor, each of which needs a package that is optional."""
