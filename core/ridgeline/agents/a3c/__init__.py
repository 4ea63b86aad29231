"""A3C (Mnih et al. 2016): workers that update shared weights asynchronously."""
