"""Guesses at a sequence's next tokens, which one step then checks all at once.

A guess is kept only if it equals the token that the model draws there, so it changes how soon
an answer comes and never what it is.
"""
