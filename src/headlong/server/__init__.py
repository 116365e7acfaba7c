"""The HTTP server, for OpenAI's, Anthropic's and llama.cpp's protocols."""
