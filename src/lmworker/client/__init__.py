"""The Python clients: all that a web backend needs."""
