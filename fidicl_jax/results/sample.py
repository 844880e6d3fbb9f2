"""What a result folder keeps of a template's queries: their identity, and a sample of the text."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Query:
    row: int
    text: str
    choices: list[str]
    target: str


@dataclass(frozen=True, kw_only=True)
class QuerySample:
    """The content of a file under `queries/`."""

    task: str
    template: str
    # Hashes of the split's source and of its tokens. If either matches, the queries are the same.
    hashes: list[str]
    majority: dict[str, float]  # each metric of always giving the commonest target
    queries: list[Query]
