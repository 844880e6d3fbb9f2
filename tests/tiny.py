"""Tiny random models with real vocabularies, saved by the libraries that define their formats."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from huggingface_hub import hf_hub_download
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
    T5Config,
    T5ForConditionalGeneration,
)

GPT2, SMOLLM = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MPNET = "sentence-transformers/all-mpnet-base-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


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


def save_causal(folder, kind="gpt2", context=128, **more):
    """A tiny random decoder-only model. Llama has grouped queries and an untied head."""
    tokenizer = AutoTokenizer.from_pretrained(GPT2 if kind == "gpt2" else SMOLLM)
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2}
    sizes |= {"max_position_embeddings": context, "bos_token_id": tokenizer.bos_token_id}
    sizes |= {"num_key_value_heads": 2, "intermediate_size": 48} if kind == "llama" else {}
    config = AutoConfig.for_model(kind, vocab_size=len(tokenizer), **sizes, **more)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config)
        for name, param in model.named_parameters():
            param.normal_(1.0 * (param.ndim == 1 and name.endswith("weight")), 0.3)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)


def save_encoder(folder, kind="bert", seed=0, multilingual=False, **pooling):
    """A tiny random sentence encoder with a real vocabulary, saved by sentence-transformers."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

    source = MULTILINGUAL if multilingual else MPNET if kind == "mpnet" else MINILM
    tokenizer = AutoTokenizer.from_pretrained(source)
    sizes = {"hidden_size": 24, "intermediate_size": 40, "num_attention_heads": 3}
    config = AutoConfig.for_model(kind, vocab_size=len(tokenizer), num_hidden_layers=2, **sizes)
    with torch.random.fork_rng(devices=[]), torch.no_grad(), TemporaryDirectory() as plain:
        torch.manual_seed(seed)
        model = AutoModel.from_config(config)
        for name, param in model.named_parameters():
            param.normal_(1.0 * name.endswith("LayerNorm.weight"), 0.3)
        model.save_pretrained(plain)
        tokenizer.save_pretrained(plain)
        modules = [Transformer(plain, max_seq_length=48), Pooling(24, **pooling)]
        modules += [] if pooling else [Normalize()]
        SentenceTransformer(modules=modules, device="cpu").save(
            str(folder), create_model_card=False
        )
    return Path(folder)
