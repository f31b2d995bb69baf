"""Labelled files to a model folder."""
