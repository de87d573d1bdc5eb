"""Every module here is imported, and its ``@scenario`` functions can be run by name."""
