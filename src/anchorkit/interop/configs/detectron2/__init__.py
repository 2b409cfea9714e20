"""Reads and writes detectron2's YAML configs."""
