"""How good a model is on labelled rows, and why it answers as it does."""
