"""Import of published checkpoints: timm's ResNets, torchvision's Faster R-CNN and DETR."""
