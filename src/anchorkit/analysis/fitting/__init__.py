"""A fit's result: its candidates, and whether they beat the current recipe by more than noise."""
