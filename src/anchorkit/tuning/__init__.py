"""Choosing a recipe: geometry makes a short list, and short trainings decide."""
