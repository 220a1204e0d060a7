"""A compiled language model."""

from collections.abc import Generator, Mapping, Sequence
from typing import Any

from qcc.api.program import Program
from qcc.llm import generation
from qcc.llm.decoder import Config
from qcc.llm.generation import Statistics
from qcc.llm.sampling import Sampler, checked_count
from qcc.llm.session import Session
from qcc.llm.text.chat_text import ChatText
from qcc.llm.text.tokenizer import Stream, Tokenizer
from qcc.support.errors import InvalidType, InvalidValue


class Model:
    """`llm.load` makes these. Sessions share its weights, and may run in different threads."""

    def __init__(self, program: Program, config: Config, tokenizer: Tokenizer | None, context: int):
        self.program, self.config, self.context = program, config, context
        self.tokenizer = tokenizer
        """None if the checkpoint has none."""

    def __repr__(self) -> str:
        sizes = f"{self.config.layers} layers of width {self.config.hidden_size}"
        return f"<qcc.llm.Model: {sizes}, context {self.context}, for {self.program.target}>"

    def session(self) -> Session:
        return Session(self.program, self.config, self.context)

    def generate(
        self, prompt: str | Sequence[Mapping[str, Any]], *, max_tokens: int | None = None,
        temperature: float | None = 0, top_k: int | None = None, top_p: float | None = None,
        min_p: float | None = None, repetition_penalty: float | None = None,
        seed: int | None = None, stop: Any = None, session: Session | None = None,
        guess: bool = True, statistics: Statistics | None = None,
    ) -> Generator[str]:  # fmt: skip
        """Yields the text that continues a prompt, or that answers messages.

        It ends at one of the model's stop tokens, before a string or a token in `stop`, after
        `max_tokens`, or when the context is full. Given a session, it reuses the longest common
        prefix. `guess` changes only the speed. `statistics` is filled in as it goes.
        """
        tokenizer = self.tokenizer
        if tokenizer is None:
            raise InvalidValue(
                "this checkpoint has no tokenizer.json or vocabulary, so only `session.feed` works"
            )
        sampler = Sampler(temperature, top_k, top_p, min_p, seed, repetition_penalty)
        limit = None if max_tokens is None else checked_count(max_tokens, "max_tokens")
        strings, ends = generation.checked_stops(stop, self.config.vocabulary)
        ends |= tokenizer.stop_tokens | tokenizer.added_among(strings)
        strings = [spelling for given in strings for spelling in tokenizer.spellings(given)]
        statistics = Statistics() if statistics is None else statistics
        if not isinstance(statistics, Statistics):
            raise InvalidType(f"statistics must be an llm.Statistics, got {statistics!r:.60}")
        vars(statistics).update(vars(Statistics()))
        session = self.session() if session is None else session
        if not isinstance(session, Session):
            raise InvalidType(f"session must be from model.session(), got {type(session).__name__}")
        if session.program is not self.program:
            raise InvalidValue("the session belongs to another model")
        text = prompt if isinstance(prompt, str) else tokenizer.chat_text(prompt)
        ids = session.tokens_that_fit(tokenizer.prompt(text), 0)
        continues = text.continues if isinstance(text, ChatText) else True
        made = generation.tokens(session, ids, sampler, limit, ends, guess, statistics)
        return generation.text(made, Stream(tokenizer, continues), strings, statistics)
