"""Writes a recipe's anchors as torchvision code."""
