"""Settings from keywords and environment variables, and the plugins that they name."""
