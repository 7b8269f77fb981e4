"""The applications that are edited. Each activity reports what it does by calling `effect`."""
