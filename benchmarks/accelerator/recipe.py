"""The paper's recipe in transformers, with a JAX model's weights, on token ids."""

import torch
import transformers

from benchmarks import peers
from fidicl_jax.data.examples import Example
from fidicl_jax.fusion.layout import Arrangement
from fidicl_jax.model import weights
from fidicl_jax.model.t5 import T5


class Recipe(peers.Transformers):
    """In float32. Call it under `with torch.device(...)`, as it was made."""

    def __init__(self, model: T5, arrangement: Arrangement, query: Example) -> None:
        """All queries have the choices of `query`."""
        torch.set_grad_enabled(False)
        shape = model.config
        config = transformers.T5Config(
            vocab_size=shape.vocab_size,
            d_model=shape.d_model,
            d_ff=shape.d_ff,
            num_heads=shape.num_heads,
            d_kv=shape.head_size,
            num_layers=shape.encoder_layers,
            num_decoder_layers=shape.decoder_layers,
            feed_forward_proj="gated-gelu",
            tie_word_embeddings=False,
            decoder_start_token_id=0,
        )
        with torch.device("meta"):
            self._t5 = transformers.T5ForConditionalGeneration(config).eval()
        tensors = {name: torch.tensor(value) for name, value in weights.unstack(model).items()}
        for side in ("encoder", "decoder"):
            tensors[f"{side}.embed_tokens.weight"] = tensors["shared.weight"]
        self._t5.load_state_dict(tensors, assign=True)
        self._input = lambda one: arrangement.passes(one, ())[0].segments[0].tolist()
        self._labels = list(map(list, arrangement.passes(query, query.choices)[0].answers))
        shots = [torch.tensor([shot.tolist()]) for shot in arrangement.cached[0]]
        self._cached = torch.cat([self._encode(shot) for shot in shots], 1)

    def _decode(self, *arrays: torch.Tensor) -> torch.Tensor:
        return super()._decode(*arrays).cpu()
