"""What a chat model writes, taken apart into text, reasoning and tool calls."""
