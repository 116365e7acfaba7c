"""Speech: recordings, Whisper's features and tokens, and transcripts."""
