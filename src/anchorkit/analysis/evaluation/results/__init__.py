"""Ties a results file to a dataset: its images, its split and its classes."""
