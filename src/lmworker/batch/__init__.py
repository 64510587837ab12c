"""Files of requests: read a row at a time, and answered into a file that can be resumed."""
