"""Fine-tuning a user's Ultralytics model in Ultralytics' own trainer, as an arm of a comparison."""
