"""Reading a model's reply as text, reasoning and tool calls. Start at `parser.py`."""
