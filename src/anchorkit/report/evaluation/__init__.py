"""An evaluation as terminal output, as an HTML report and as a CSV, and the commands that act on it."""
