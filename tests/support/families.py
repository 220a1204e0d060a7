"""Small random checkpoints of each family, as transformers saves them, with its logits."""

import json

import numpy as np
import tokenizers

VOCABULARY, LENGTH = 320, 150
SMALL = {
    "vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 700,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_GRANITE = {
    "embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.6,
    "attention_multiplier": 0.2, "tie_word_embeddings": True,
}  # fmt: skip
_GRANITE_MOE = _GRANITE | {"num_local_experts": 8, "num_experts_per_tok": 3}
_MAMBA = {
    "layer_types": ["mamba", "attention", "mamba"], "num_hidden_layers": 3, "mamba_n_heads": 8,
    "mamba_d_head": 16, "mamba_d_state": 16, "shared_intermediate_size": 32, "mamba_chunk_size": 32,
}  # fmt: skip
_DELTA = {
    "head_dim": 32, "linear_key_head_dim": 16, "linear_value_head_dim": 32, "num_hidden_layers": 3,
    "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
}  # fmt: skip
_GEMMA4 = {
    "head_dim": 16, "global_head_dim": 32, "sliding_window": 5, "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2, "final_logit_softcapping": 3.0,
    "vocab_size_per_layer_input": VOCABULARY,
}  # fmt: skip
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 175}
_DEEPSEEK = {
    "num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 32, "v_head_dim": 16, "n_routed_experts": 8, "num_experts_per_tok": 3,
    "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1, "moe_intermediate_size": 32,
    "scoring_func": "sigmoid",
}  # fmt: skip
_LONGROPE = {
    "rope_type": "longrope", "rope_theta": 100.0, "partial_rotary_factor": 0.75,
    "short_factor": [1, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1, 2, 3, 4, 5, 6],
}  # fmt: skip
FAMILIES = {
    "qwen3_moe": _EXPERTS | {"head_dim": 32, "norm_topk_prob": True},
    "granite": _GRANITE,
    "granitemoe": _GRANITE_MOE,
    "granitemoehybrid": _GRANITE_MOE | _MAMBA | {"mamba_n_groups": 2},
    "granitemoehybrid:dense": _GRANITE_MOE | _MAMBA | {"num_local_experts": 0},
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 64},
    "gemma4_text": _GEMMA4 | {
        "hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2, "use_double_wide_mlp": True,
    },
    "gemma4_text:experts": _GEMMA4 | {
        "hidden_size_per_layer_input": 0, "enable_moe_block": True, "num_experts": 8,
        "top_k_experts": 3, "moe_intermediate_size": 32, "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    },
    "gpt_oss": {
        "head_dim": 16, "num_local_experts": 8, "num_experts_per_tok": 3, "sliding_window": 5,
        "rope_parameters": _YARN | {"truncate": False, "rope_theta": 500.0},
    },
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3},
    "deepseek_v3": _DEEPSEEK | {
        "rope_parameters": _YARN | {"rope_theta": 500.0, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "deepseek_v3:plain": _DEEPSEEK | {"q_lora_rank": None, "n_group": 1, "topk_group": 1},
    "phi3": {"sliding_window": 40, "original_max_position_embeddings": 700},
    "phi3:long": {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 100},
    "smollm3": {"no_rope_layer_interval": 2},
    "olmo2": {},
    "starcoder2": {},
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 3},
    "lfm2_moe": _EXPERTS | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "gpt2": {"n_ctx": 700},
}  # fmt: skip
TOKENS = np.random.default_rng(0).integers(3, VOCABULARY, LENGTH).tolist()


def random_model(name, **changes):
    import torch
    import transformers

    kind = name.partition(":")[0]
    settings = json.loads(json.dumps(SMALL | FAMILIES[name] | changes))
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return randomized(model.to(torch.float32).eval())


def randomized(model):
    """Fresh models have norms of ones and biases of zeros, which would hide mistakes."""
    import torch

    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith("A_log"):  # slow decays, so that old tokens still count
            tensor.copy_(noise - 3)
        elif tensor.ndim == 1 or "bias" in name:
            tensor.add_(noise / 4)
        else:
            tensor.copy_(noise * min(tensor.shape[-1], 64) ** -0.5)
    return model


def logits_of(model, ids=TOKENS):
    import torch

    with torch.no_grad():
        return model(torch.tensor([ids]), use_cache=False).logits[0].numpy()


def saved(model, folder):
    """Gemma's converter counts the tokenizer's tokens."""
    model.save_pretrained(folder)
    vocabulary = {chr(0x100 + number): number for number in range(VOCABULARY)}
    tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [])).save(str(folder / "tokenizer.json"))
    return folder
