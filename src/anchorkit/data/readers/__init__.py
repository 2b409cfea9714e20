"""A module for each label format, with `SUFFIXES`, `find` and `read`, and the helpers that they share."""
