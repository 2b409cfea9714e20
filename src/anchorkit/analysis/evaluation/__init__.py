"""After training: which boxes a model finds, why it misses the rest, and whether a change helped."""
