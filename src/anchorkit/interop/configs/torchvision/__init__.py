"""Writes a recipe's anchors as torchvision code, and measures torchvision's backbones."""
