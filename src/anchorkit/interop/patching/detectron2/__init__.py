"""Patches for detectron2's RetinaNet and RPN."""
