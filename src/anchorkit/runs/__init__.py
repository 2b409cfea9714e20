"""The run folder: what a training stores, and how every earlier format of it is opened."""
