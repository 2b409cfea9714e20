"""Other frameworks' trained models, as a recipe and a network. No code in a file is ever run."""
