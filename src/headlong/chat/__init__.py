"""What chat models write besides their answers: reasoning and tool calls."""
