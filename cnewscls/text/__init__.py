"""Text to ids: cleaning, segmenters, the vocabulary and n-grams."""
