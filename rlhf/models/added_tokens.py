"""Embeddings for tokens that a tokenizer has gained since its model was trained."""

from typing import Any


def add_embeddings(transformer: Any, tokens: int) -> int:
    """Each new one starts as the mean of the others, which disturbs them least. Returns their number."""
    known = len(transformer.get_input_embeddings().weight)
    if tokens <= known:
        return 0
    transformer.resize_token_embeddings(tokens, mean_resizing=False)
    for table in filter(None, (transformer.get_input_embeddings(), transformer.get_output_embeddings())):
        table.weight.data[known:] = table.weight.data[:known].mean(0)
    return tokens - known
