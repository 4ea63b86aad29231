"""The transformer world model (Robine et al. 2023). docs/world-model.md maps it to these modules.

Shape letters: B sequences, T steps, N observations, S stacked frames; H, W, C a frame's height,
width and channels; V latent variables of K classes, Z = V * K; D a token's size; A actions.
"""
