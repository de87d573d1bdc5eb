"""Building and testing for other platforms, on a Linux machine."""
