"""Scoring detections against the ground truth, explaining each error, and deciding what to change."""
