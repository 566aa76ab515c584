"""Reading, packing and merging an image's layers."""
