"""Paths, files, digests and the log, for all to use."""
