"""The lock file: contracts and generated histories, to check a build with no server."""
