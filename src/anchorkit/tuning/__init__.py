"""Choosing a recipe: the labels give a short list of geometries, and short training runs decide."""
