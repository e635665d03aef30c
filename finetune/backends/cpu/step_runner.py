"""The training step on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager

from finetune.backends.cpu.backend import CPUBackend, WeightCache
from finetune.backends.cpu.linear import CachedWeight, get_unquantized_layers
from finetune.backends.sdpa.lm_loss import OutputWeight
from finetune.backends.step_runner import EagerStepRunner, TrainingSetup


class CPUStepRunner(EagerStepRunner):
    """Casts each weight once per step, and overwrites the linear layers' gradients instead of zeroing them."""

    def __init__(self, setup: TrainingSetup, backend: CPUBackend) -> None:
        super().__init__(setup)
        self.backend, decoder = backend, setup.decoder
        base_layers = get_unquantized_layers(decoder)
        output_weight = None
        if setup.has_lm_loss:
            output_weight = OutputWeight(decoder.output_embedding.weight, backend.dtype, accumulate_in_place=True)
        self.weight_cache = WeightCache(
            {layer: CachedWeight(layer.weight, backend.dtype) for layer in base_layers}, output_weight
        )
        overwritten_parameters = {layer.weight for layer in base_layers}
        self.accumulated_parameters = [
            parameter for parameter in self.parameters if parameter not in overwritten_parameters
        ]

    @contextmanager
    def accumulate_gradients(self) -> Iterator[None]:
        cache = self.weight_cache
        self.zero_gradients(self.accumulated_parameters)
        for cached_weight in cache.linear_weights.values():
            cached_weight.refresh_compute_weight()
        if cache.output_weight:
            cache.output_weight.refresh_compute_weight()
        self.backend.weight_cache = cache
        try:
            yield
        finally:
            self.backend.weight_cache = None
        # If this process had no micro-batch, the previous step's gradients were not overwritten.
        self.zero_gradients(
            [cached_weight.weight for cached_weight in cache.linear_weights.values() if not cached_weight.has_grad]
        )
