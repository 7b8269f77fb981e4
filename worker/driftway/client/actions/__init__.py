"""Operators' actions on runs. Each is written once, for `Run` and `Selection` alike."""
