"""OpenAI's requests and replies as lmworker's, for the gateway and for batch files. No I/O."""
