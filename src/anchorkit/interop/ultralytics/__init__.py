"""A user's own Ultralytics model: loads it without running the file's code, changes its levels, saves it."""
