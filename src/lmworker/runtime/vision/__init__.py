"""From a request's images to places in a prompt, and to what the model reads there."""
