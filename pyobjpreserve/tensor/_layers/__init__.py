"""PyLayer: layers with a hand-written backward."""
