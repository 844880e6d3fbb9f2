"""MiniLM's rate from text to vectors, beside sentence-transformers and ONNX Runtime."""

import time
from collections.abc import Callable
from statistics import median

import huggingface_hub as hub
import numpy as np
import onnxruntime
from sentence_transformers import SentenceTransformer

from benchmarks import common
from benchmarks.accuracy import sets
from fidicl_jax.fusion.embedder import Embedder
from fidicl_jax.model import runtime
from fidicl_jax.model.sentence_encoder import load_encoder
from fidicl_jax.predict.models import ENGLISH_ENCODER

ONNX = "Xenova/all-MiniLM-L6-v2"
SETS, ROWS, ROUNDS = ("banking77", "subj"), 512, 3
BATCH = 32  # the default of sentence-transformers, which also sorts texts by length

Encode = Callable[[list[str]], np.ndarray]


def ours(dtype: str) -> Encode:
    encoder = load_encoder(ENGLISH_ENCODER, dtype)
    embed = Embedder(encoder)
    return lambda texts: embed([encoder.tokenizer.encode(text)[0] for text in texts])


def onnx(torch_model: SentenceTransformer) -> Encode:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = runtime.cores()  # it would count the host's, not the process's
    session = onnxruntime.InferenceSession(hub.hf_hub_download(ONNX, "onnx/model.onnx"), options)

    def encode(texts: list[str]) -> np.ndarray:
        order, parts = np.argsort([-len(text) for text in texts]), []
        for start in range(0, len(texts), BATCH):
            batch = [texts[index] for index in order[start : start + BATCH]]
            inputs = torch_model.tokenizer(
                batch, padding=True, truncation=True, return_tensors="np"
            )
            states = session.run(None, dict(inputs))[0]
            parts.append((states * inputs["attention_mask"][..., None]).sum(1))
        sums = np.concatenate(parts)[np.argsort(order)]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    return encode


def main() -> None:
    args = common.arguments(__doc__).parse_args()
    theirs = SentenceTransformer(ENGLISH_ENCODER, device="cpu")
    entries = {"PyTorch": theirs.encode, "ONNX Runtime": onnx(theirs)}
    entries |= {f"fidicl-jax, {dtype}": ours(dtype) for dtype in runtime.DTYPES[1:]}
    for name in SETS:
        texts = [text for text, _ in sets.rows(args.data_dir, name, "train")[:ROWS]]
        vectors = {title: encode(texts) for title, encode in entries.items()}
        rates: dict[str, list[float]] = {title: [] for title in entries}
        for _ in range(ROUNDS):
            for title, encode in entries.items():
                began = time.perf_counter()
                encode(texts)
                rates[title].append(len(texts) / (time.perf_counter() - began))
        for title, found in rates.items():
            ratio = median(np.divide(found, rates["PyTorch"]))
            error = np.abs(vectors[title] - vectors["PyTorch"]).max()
            print(f"{name}, {title}: {median(found):.0f} a second, {ratio:.2f}x, error {error:.0e}")


if __name__ == "__main__":
    with runtime.compile_cache():
        main()
