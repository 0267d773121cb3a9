"""`llmtune serve` starts another project's OpenAI-compatible server on a run or an export."""
