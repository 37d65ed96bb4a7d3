"""Plain functions of one photo's boxes and feature maps."""
