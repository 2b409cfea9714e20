"""Reads and writes Ultralytics' model YAML."""
