"""Plugins that need optional packages: payload encryption and OpenTelemetry tracing."""
