"""Texts to probabilities, without torch."""
