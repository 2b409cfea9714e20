"""The results of fits and comparisons, and the tests of whether a change beats the current recipe."""
