"""Launching and controlling runs: the local queue, resource allocation and Slurm."""
