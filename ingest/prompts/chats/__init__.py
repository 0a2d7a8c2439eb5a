"""From a chat to its text, and the place of each message in that. Start at `chat.Chat`.

Takes messages in any vendor's layout, and a tokenizer with a chat template. May import `ingest.tokenizing`.
"""
