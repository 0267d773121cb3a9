"""Turns what an earlier release stored into today's form, as it is read. Stored files are never changed.

No other package knows that there were earlier releases. These are the formats:

1. A checkpoint has no digests, and keeps a rollout as JSON.
2. A checkpoint has digests, and keeps a rollout as tensors.
3. A checkpoint records the defaults that its run chose, and a run records its first model. Four metrics have
   new names.
"""

FORMAT_VERSION = 3
