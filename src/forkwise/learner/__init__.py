"""From Samples to new weights. Nothing here knows which method made them."""
