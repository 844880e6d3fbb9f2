"""Classification as entailment, worded alike in training and for labels that are new."""

VERDICTS = ("entailment", "contradiction")


def question(text: str, label: str) -> str:
    ask = 'Given the premise, is the hypothesis "entailment" or "contradiction"?'
    return f"{ask}\nHypothesis: This example is {label}.\nPremise: {text}"
