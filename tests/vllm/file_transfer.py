"""A weight-transfer backend that needs no GPU: vLLM's real handshake, with a file in place of NCCL."""

from dataclasses import dataclass

from safetensors.torch import load_file, save_file
from vllm.distributed.weight_transfer import base, factory

BACKEND = "file"


@dataclass
class FileTrainerInitInfo(base.TrainerInitInfo):
    backend = BACKEND
    path: str


@dataclass
class _InitInfo(base.WeightTransferInitInfo):
    path: str


@dataclass
class _UpdateInfo(base.WeightTransferUpdateInfo):
    names: list[str]


class _Receiver(base.WeightTransferEngine):
    init_info_cls, update_info_cls = _InitInfo, _UpdateInfo

    def init_transfer_engine(self, init_info):
        self._path = init_info.path

    def start_weight_update(self):
        from vllm.model_executor.model_loader.reload import initialize_layerwise_reload

        initialize_layerwise_reload(self.model)

    def receive_weights(self, update_info):
        tensors = load_file(self._path)
        self.model.load_weights((name, tensors[name]) for name in update_info.names)

    def finish_weight_update(self):
        from vllm.model_executor.model_loader.reload import finalize_layerwise_reload

        finalize_layerwise_reload(self.model, self.model_config)

    def shutdown(self):
        self._path = None


class _Sender(base.TrainerWeightTransferEngine):
    init_info_cls = FileTrainerInitInfo

    @classmethod
    def trainer_init(cls, init_info, *, client, source=None):
        if init_info.is_sender:
            client.init_weight_transfer_engine({"path": init_info.path})
        sender = cls(client=client, source=source, is_sender=init_info.is_sender)
        sender.path = init_info.path
        return sender

    def send_weights(self):
        names = [tensor.name for tensor in self.source.metadata()]
        if self.is_sender:
            self.client.start_weight_update()
        tensors = dict(iter(self.source))
        assert list(tensors) == names
        if self.is_sender:
            save_file(tensors, self.path)
            self.client.update_weights({"names": names})
            self.client.finish_weight_update()


factory.WeightTransferEngineFactory.register_engine(BACKEND, _Receiver)
factory.WeightTransferTrainerFactory.register_engine(BACKEND, _Sender)
