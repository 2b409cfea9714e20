"""The networks that anchorkit's own trainer builds: backbone, neck and heads."""
