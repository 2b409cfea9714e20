"""Patches for YOLOX's head."""
