"""The audit: which boxes a recipe gives positive anchors, and why the others get none."""
