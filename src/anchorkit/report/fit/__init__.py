"""Fits, trials and comparisons in the terminal and as a page."""
