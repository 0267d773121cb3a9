"""Gives vLLM's interface for weight transfer a backend that reads each layer from a safetensors file.

Its own backends need CUDA, and either vLLM in the trainer's environment or pickles over HTTP.
"""

from dataclasses import dataclass

from safetensors.torch import load_file
from vllm.distributed.weight_transfer import WeightTransferEngine, WeightTransferEngineFactory, base
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload


@dataclass
class _Update(base.WeightTransferUpdateInfo):
    file: str


class _FileEngine(WeightTransferEngine):
    init_info_cls, update_info_cls = base.WeightTransferInitInfo, _Update

    def init_transfer_engine(self, init_info: object) -> None:
        """Files need no connection."""

    def start_weight_update(self) -> None:
        initialize_layerwise_reload(self.model)

    def receive_weights(self, update_info: _Update) -> None:
        self.model.load_weights(load_file(update_info.file, str(self.device)).items())

    def finish_weight_update(self) -> None:
        finalize_layerwise_reload(self.model, self.model_config)
        # A tied lm_head is sent nothing, so on a CPU it would keep its packed copy of the old embeddings.
        for module in self.model.modules():
            if isinstance(getattr(module, "quant_method", None), UnquantizedEmbeddingMethod):
                module.quant_method.process_weights_after_loading(module)

    def shutdown(self) -> None:
        """It holds nothing."""


class Extension:
    """Named as `--worker-extension-cls`, it has each of the server's workers import this module."""


WeightTransferEngineFactory.register_engine("llmtune", _FileEngine)
