"""Frozen dataclasses from which flags, TOML keys and the manifest follow. Imports nothing heavy."""
