"""Drafts change only the speed. Their costs are made up, so that no test depends on a clock."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import qcc
from qcc import llm
from qcc.llm.batching.costs import StepCosts
from qcc.llm.drafting.drafter import Drafter, Guess
from qcc.llm.drafting.speculation import Record, Speculation
from tests.llm.watching import tokens_of
from tests.support import checkpoints as made
from tests.support import families, llama_cpp


@pytest.fixture
def slow_model(monkeypatch):
    """Any guess is then worth a try."""
    monkeypatch.setattr(StepCosts, "seconds", lambda self, rows: 1e6)


@pytest.fixture(scope="module")
def drafted(file, folder):
    return llm.load(file, draft=folder)


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.8}, {"temperature": 1, "top_k": 9, "presence_penalty": 1}]
)
def test_a_smaller_model_changes_no_text(options, drafted, slow_model):
    prompts, options = ["the", "a b a b a b", "x" * 40], options | {"seed": 3, "max_tokens": 150}
    expected, noted = drafted.generate_many(prompts, guess=False, **options), llm.Statistics()
    assert drafted.generate_many(prompts, **options) == expected
    session = drafted.session()
    for prompt, text in zip(prompts, expected, strict=True):
        assert (
            "".join(drafted.generate(prompt, session=session, statistics=noted, **options)) == text
        )
        assert noted.steps < 0.8 * noted.tokens


def test_prompt_lookup_changes_no_token(model, slow_model):
    noted, steps = llm.Statistics(), 0
    for prompt in [5], [5, 6] * 9, [7] * 40, [1, 2, 3]:
        guessed = tokens_of(model, prompt, max_tokens=300, statistics=noted)
        assert guessed == tokens_of(model, prompt, max_tokens=300, guess=False)
        steps += noted.steps
    assert steps < 0.9 * 1200


def test_a_draft_with_other_tokens_is_refused(file, config, tmp_path):
    other = config | {"vocab_size": 320}
    with pytest.raises(qcc.Error, match="another vocabulary"):
        llm.load(file, draft=made.write_folder(tmp_path, other, dict(made.random_tensors(other))))


class _Simulated(Drafter):
    """The right token is always 0."""

    def __init__(self, random, acceptance, seconds):
        self.random, self.acceptance, self.seconds, self.spent = random, acceptance, seconds, 0

    def start(self, *_): ...
    def append(self, *_): ...

    def guess(self, earlier):
        yield from ()
        self.spent += self.seconds
        return Guess(int(self.random.random() > self.acceptance), "kind", 0.8, self.seconds)


def _speedup(drafter, row_cost, record, count=1000):
    costs, tokens, seconds = StepCosts(), 0, 0
    speculation = Speculation([drafter], record, costs)
    while tokens < count:
        try:
            next(speculation.draft(7))
        except StopIteration as end:
            draft = end.value
        costs.record(1, 1 + len(draft), step := 1 + row_cost * len(draft))
        accepted = 1 + [*draft, 1].index(1)
        for _ in range(accepted):
            speculation.append(0, None)
        tokens, seconds = tokens + accepted, seconds + step
    return tokens / (seconds + drafter.spent)


@pytest.mark.parametrize("acceptance", [0, 0.3, 0.6, 0.9])
@pytest.mark.parametrize(
    ("guess_cost", "row_cost"), [(0.1, 0.02), (0.1, 0.5), (0.7, 0.1), (1.5, 0.02)]
)
def test_a_draft_is_near_its_best_length(acceptance, guess_cost, row_cost, random):
    best = max(
        sum(acceptance**n for n in range(k + 1)) / (1 + k * (guess_cost + row_cost))
        for k in range(8)
    )
    speedup = _speedup(_Simulated(random, acceptance, guess_cost), row_cost, Record())
    assert speedup > max(0.97, 0.85 * best)


def test_a_drafter_that_begins_to_pay_is_noticed(random):
    _speedup(_Simulated(random, 0, 0.15), 0.02, record := Record())
    assert _speedup(_Simulated(random, 0.9, 0.15), 0.02, record) > 1.5


_OWN = {
    "deepseek_v3": ("model.layers.2.", "model.layers.2.", "enorm hnorm eh_proj shared_head.norm"),
    "qwen3_5_text": ("mtp.", "mtp.layers.0.", "pre_fc_norm_embedding pre_fc_norm_hidden fc norm"),
}


def _with_head(name, folder, random):
    """Returns a model, and the function that its head should be. That is a model of transformers'
    whose layers do nothing, but for one."""
    import torch

    counts = {"num_nextn_predict_layers" if "deep" in name else "mtp_num_hidden_layers": 1}
    peer, head = families.random_model(name, **counts), families.random_model(name)
    for key, tensor in head.state_dict().items():
        if ".layers.1." in key:
            tensor.copy_(tensor.flip(-1))
        elif ".layers." in key and key.endswith(
            ("o_proj.weight", "down_proj.weight", "out_proj.weight")
        ):
            tensor.zero_()
    own, block, names = _OWN[name]
    tensors = load_file(families.saved(peer, folder) / "model.safetensors")
    for key, tensor in load_file(
        families.saved(head, folder / "head") / "model.safetensors"
    ).items():
        tensors |= {block + key.partition(".layers.1.")[2]: tensor} if ".layers.1." in key else {}
    gains, joining = (
        random.uniform(0.5, 1.5, (2, 64)).astype("f4"),
        random.standard_normal((64, 128), "f4") / 8,
    )
    head.model.norm.weight.data *= 0.5
    parts = *(gains - ("qwen" in name)), joining, head.model.norm.weight.detach().numpy()
    tensors |= {f"{own}{key}.weight": part for key, part in zip(names.split(), parts, strict=True)}
    save_file(tensors, folder / "model.safetensors")

    @torch.no_grad()
    def expected(ids):
        ids = torch.tensor([ids])
        sides = peer.get_input_embeddings()(ids[:, 1:]), peer.model(ids[:, :-1]).last_hidden_state
        normed = [
            torch.rms_norm(x, [64], torch.tensor(g), 1e-6)
            for x, g in zip(sides, gains, strict=True)
        ]
        return (
            head(inputs_embeds=torch.cat(normed, -1) @ torch.tensor(joining).T)
            .logits[0, -1]
            .numpy()
        )

    return expected


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", _OWN)
def test_a_multi_token_head(name, tmp_path, random, slow_model, monkeypatch):
    pytest.importorskip("transformers")
    expected, prompt = _with_head(name, tmp_path, random), families.TOKENS[:12]
    sources = [tmp_path]
    if "qwen" in name:  # the converter drops DeepSeek's head
        llama_cpp.convert(sources, has_head=True)
        sources.append(tmp_path / "model.gguf")
    for source in sources:
        model, asked = llm.load(source, precision="exact"), []
        device = model.draft.scheduler.device

        def run(batch, *others, device=device, asked=asked):
            asked.append((batch, results := type(device).run(device, batch, *others)))
            return results

        monkeypatch.setattr(device, "run", run, raising=False)
        tokens = tokens_of(model, prompt, max_tokens=4)
        assert tokens == tokens_of(model, prompt, max_tokens=4, guess=False)
        for batch, results in asked:
            (length,), is_guess = batch.sequences[:, 2] + 1, batch is asked[1][0]
            if not is_guess:
                np.testing.assert_allclose(
                    results.logits[0], expected((prompt + tokens)[:length]), atol=1e-3
                )
        assert len(asked) == 3 and llm.load(source, precision="exact", draft=False).draft is None
