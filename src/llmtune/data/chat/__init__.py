"""These modules render chats with the model's template, and tokenize them."""
