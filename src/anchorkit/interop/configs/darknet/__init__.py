"""Reads and writes darknet's cfg."""
