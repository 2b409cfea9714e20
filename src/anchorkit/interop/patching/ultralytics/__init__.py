"""Patches for Ultralytics' models, losses and trainers."""
