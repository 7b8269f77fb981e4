"""Measures whether `dw check` tells harmful edits from harmless ones. See docs/releases.md."""
