"""Files to Arrow batches and back, one file a format."""
