"""Keeps the held-out and meta-validation tasks out of tasksource's training mixtures.

tasksource records few derivations, so this list rests on how each data set was made. Where in
doubt it leaves a task out: one task fewer costs little, and a leak spoils every result.
"""

import re
from collections.abc import Iterable

# Each reason's names match whole words of a task's id or repositories, whatever the punctuation.
# That also catches two namesakes, add_one_rte and the treebank ro_art.
_REASONS = {
    "is held out": "anli hellaswag cb commitmentbank copa rte wic wsc winogrande story_cloze",
    "is the source of a meta-validation task": "bigbench big_bench strategy_qa vitaminc winowhy",
    "is BIG-bench's language identification, on other text": "language_identification wili",
    "translates or extends a held-out task": "xcopa xstory_cloze xwinograd xlwic",
    "translates ANLI, among others": "multilingual_nli_26lang",
    "merges NLI sets, ANLI among them": "doc_nli dataset_train_nli",
    "takes pairs from the RTE challenges": "equate",
    "rewrites WSC or Winogrande": "wnli winodict",
    "holds Winograd schemas, as WSC does": "definite_pronoun_resolution dpr axg dnc knowref60k",
    "is built on ROCStories, as Story Cloze is": "art tracie rocstories",
    "takes contexts from ROCStories and COPA": "joci",
    "shares ActivityNet captions or wikiHow articles with HellaSwag": "swag wikihow paradise",
    "recasts tasksource itself, held-out tasks included": (
        "tasksource_dpo_pairs tasksource_instruct zero_shot_label_nli icl_symbol_tuning"
    ),
    "takes prompts from instruction collections, which include held-out tasks": (
        "flan natural_instructions ultrafeedback promptshield safe_guard_prompt_injection"
    ),
}


def held_out_reason(names: Iterable[str]) -> str | None:
    """Returns why a task with these names must not be trained on, or None if it may."""
    spellings = [re.sub(r"[^a-z0-9]+", "_", f"_{name.lower()}_") for name in names]
    for reason, words in _REASONS.items():
        if any(f"_{word}_" in spelling for word in words.split() for spelling in spellings):
            return reason
    return None
