"""A chat request to a prompt, whichever renderer writes it."""
