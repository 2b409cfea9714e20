"""Classification and box losses, and the criteria that combine them for each family of detectors."""
