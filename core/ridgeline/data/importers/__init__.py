"""Readers of other projects' Atari datasets. None unpickles anything or needs TensorFlow."""
