"""The run folder: its files, their format versions, and the fingerprint of its data."""
