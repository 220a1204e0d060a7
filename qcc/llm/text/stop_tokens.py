"""The tokens that end an answer, by their names. A GGUF file names only one or two of those that
its model writes, so llama.cpp knows them this way too."""

from collections.abc import Mapping

from tokenizers import AddedToken

TURN_ENDS = frozenset({
    "<|im_end|>", "<|ifm|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>",
    "<|endoftext|>", "<|end_of_text|>", "<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>",
    "<|tool_response>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<EOT>", "_<EOT>",
    "[EOT]", "[EOS]", "[e~[", "<\uff5cend▁of▁sentence\uff5c>",
    "<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<|fim_repo|>", "<fim-repo>", "<|repo_name|>",
    "<reponame>", "<|file_sep|>",
})  # fmt: skip
"""These are control tokens, whatever kind a file gives them."""
_AMBIGUOUS = {"</s>", "<PAD>", "[PAD]", "<REPO>"}
"""These end an answer only as control tokens. To Qwen and Gemma, `</s>` is a tag of HTML."""


def by_name(added: Mapping[int, AddedToken]) -> set[int]:
    special = {token.content: number for number, token in added.items() if token.special}
    names = special.keys() & (TURN_ENDS | _AMBIGUOUS)
    if names & {"<|call|>", "<|calls|>"} and names & {"<|return|>", "<|flush|>"}:
        names.discard("<|end|>")  # which then ends only one message of an answer
    return {special[name] for name in names}
