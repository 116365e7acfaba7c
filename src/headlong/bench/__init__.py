"""What each method gains on one model, one set of prompts and this machine."""
