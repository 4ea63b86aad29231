"""The learning algorithms. `base.py` defines their interface, and `registry.py` lists them."""
