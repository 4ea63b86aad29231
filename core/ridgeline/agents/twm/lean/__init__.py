"""The `lean` design: Q(lambda) on real replay, with a latent model that trains the encoder.

Shape letters: T steps, B sequences, N observations, E environments, A actions, K bins, D the
latent size, C encoder channels. A frame is (64, 64, 3), a stack is 4 frames, and a view is the
int8 array (32, 32, 8) that the networks read in place of a stack.
"""
