"""Patches for torchvision's detectors."""
