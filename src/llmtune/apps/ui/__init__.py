"""`llmtune ui` is a web app on a folder of data and runs. Only its workers and its jobs import torch."""
