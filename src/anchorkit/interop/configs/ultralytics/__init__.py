"""Reads Ultralytics' model YAMLs, changes their levels and writes them."""
