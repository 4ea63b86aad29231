"""The commands and the console. It shows and asks; the engine computes."""
