"""Reads and writes YOLOv5's and YOLOv7's model YAML."""
