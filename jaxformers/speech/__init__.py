"""Whisper's way from sound of any length to text with times."""
