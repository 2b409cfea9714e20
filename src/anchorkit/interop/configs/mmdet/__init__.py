"""Reads and writes mmdetection's and mmyolo's configs."""
