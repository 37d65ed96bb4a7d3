"""The objective, the sharded step and the loop around them."""
