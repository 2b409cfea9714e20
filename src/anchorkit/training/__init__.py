"""anchorkit's own trainer: setup, data loading, augmentation, the optimizer and the loop."""
