"""Holds the stand-in messages that show how a template treats each kind."""

from llmtune.data.formats.messages import Message

MARK = "Zq7mark"
THOUGHT = "Zq7thought"
QUESTION: Message = {"role": "user", "content": "Hello"}
COMPLETION: Message = {"role": "assistant", "content": MARK}
TOOL = {
    "type": "function",
    "function": {"name": "look", "description": "Looks.", "parameters": {"type": "object", "properties": {}}},
}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00001", "type": "function", "function": {"name": "look", "arguments": {}}}],
}
RESULT: Message = {"role": "tool", "name": "look", "tool_call_id": "call00001", "content": "Seen"}
