"""Finds errors in the labels: from the labels alone, and by comparing them with a model's detections."""
