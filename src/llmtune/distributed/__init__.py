"""These modules spread a run over processes, with DDP, DeepSpeed ZeRO or FSDP."""
