"""Cuts large images into overlapping tiles, and joins the detections of the tiles."""
