"""Token ids to more token ids."""
