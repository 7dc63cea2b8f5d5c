"""BCR, which packs several problems into one prompt."""
