"""Speech to text, with an encoder-decoder such as Whisper."""
