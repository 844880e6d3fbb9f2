"""Tiny random T5s, saved by transformers, with T5's real vocabulary."""

import shutil
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from transformers import T5Config, T5ForConditionalGeneration


def save_model(folder, version="1.1", seed=0, layers=2):
    """The decoder has one layer more than the encoder's `layers`, so that a mix-up shows."""
    tied = {"1.0": True, "1.1": False}[version]
    config = T5Config(
        vocab_size=32128,
        d_model=32,
        d_ff=56,
        num_heads=3,
        d_kv=8,
        num_layers=layers,
        num_decoder_layers=layers + 1,
        feed_forward_proj="relu" if tied else "gated-gelu",
        tie_word_embeddings=tied,
        decoder_start_token_id=0,
    )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = T5ForConditionalGeneration(config)
        if not tied:
            # transformers 5 ties every new T5, whatever its config says.
            head = torch.randn(config.vocab_size, config.d_model) * config.d_model**-0.5
            model.lm_head.weight = torch.nn.Parameter(head)
        for name, param in model.named_parameters():
            if "layer_norm" in name:
                param.uniform_(0.5, 1.5)
            elif "relative_attention_bias" in name:
                param.normal_()
    model.save_pretrained(folder)
    spiece = hf_hub_download("google/flan-t5-small", "spiece.model")
    shutil.copyfile(spiece, Path(folder, "spiece.model"))
    return Path(folder)
