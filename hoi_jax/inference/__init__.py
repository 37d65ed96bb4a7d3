"""From pixels to ranked triplets."""
