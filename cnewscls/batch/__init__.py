"""The classify job: one batch, one file, many files; on this machine's threads or on Dask."""
