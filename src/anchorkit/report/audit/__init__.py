"""An audit in the terminal, as a page, and as a CSV."""
