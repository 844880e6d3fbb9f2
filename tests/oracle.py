"""The six methods in PyTorch, one choice at a time, sharing no code with the package."""

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

IN, OUT, MARK, EOS = [1713, 86, 2562, 1713], [1713, 3387, 2562, 1713], [32000], [1]


class Oracle:
    def __init__(self, name):
        self.model = AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32).eval()
        self.tokenizer = AutoTokenizer.from_pretrained("google/flan-t5-small")

    def ids(self, text):
        return self.tokenizer(text.strip(), add_special_tokens=False).input_ids

    def encode(self, *sequences):
        states = [self.model.encoder(torch.tensor([ids])).last_hidden_state for ids in sequences]
        return torch.cat(states, 1)

    def memories(self, method, shots, query, layout):
        shots = [IN + self.ids(x)[:256] + OUT + self.ids(y)[:63] + EOS for x, y in shots]
        x = self.ids(query)
        if method == "zero-shot":
            return [self.encode(x[:1024] + (EOS if layout == "t5" else []))]
        q = MARK + x[:256] if layout == "paper" else x[:256] + EOS
        return {
            "concat": lambda: [self.encode([i for s in shots for i in s] + q)],
            "fid": lambda: [self.encode(*shots, q)],
            "ensemble": lambda: [self.encode(s + q) for s in shots],
            "fid-pairwise": lambda: [self.encode(*(s + q for s in shots))],
            "fid-ensemble": lambda: [self.encode(s, q) for s in shots],
        }[method]()

    def log_prob(self, memory, labels):
        labels = torch.tensor([labels])
        logits = self.model(encoder_outputs=(memory,), labels=labels).logits
        return logits.log_softmax(-1).gather(-1, labels[..., None]).sum()

    @torch.no_grad()
    def passes(self, method, shots, query, choices, layout="paper"):
        """Log-probabilities as [passes, choices]."""
        limit = 1023 if method == "zero-shot" else 255
        return torch.tensor(
            [
                [self.log_prob(memory, self.ids(choice)[:limit] + EOS) for choice in choices]
                for memory in self.memories(method, shots, query, layout)
            ]
        ).numpy()
