"""The bench for density heads: their contract, and comparisons over seeds."""
