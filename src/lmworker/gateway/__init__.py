"""The HTTP front. All its state is in Redis, so any replica can serve any request."""
