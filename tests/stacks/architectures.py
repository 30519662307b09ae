"""Tiny random versions of transformers' architectures, shrunk from their default configurations."""

import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.auto import modeling_auto as auto

from trials import train

VOCABULARY, LENGTH = 96, 12

# Each value, and the names that configurations know it by.
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input encoder_vocab_size decoder_vocab_size",
    64: "mamba_d_ssm",
    48: "intermediate_size ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim n_inner ffn_hidden_size d_inner",
    32: "hidden_size d_model n_embd dim embed_dim emb_dim embedding_size word_embed_proj_dim hidden_dim "
    "projection_dim lru_width attention_hidden_size output_hidden_size pooler_hidden_size image_size",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size kv_lora_rank "
    "q_lora_rank mamba_d_head mamba_head_dim num_conv_pos_embeddings intermediate_size_mlp",
    8: "head_dim d_kv d_head v_head_dim qk_rope_head_dim qk_nope_head_dim patch_size state_size mamba_d_state "
    "ssm_state_size chunk_size mamba_chunk_size linear_key_head_dim linear_value_head_dim rotary_dim "
    "sliding_window hidden_size_per_layer_input",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_experts num_local_experts n_routed_experts mamba_n_heads mamba_num_heads "
    "linear_num_key_heads linear_num_value_heads num_conv_pos_embedding_groups",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers "
    "num_experts_per_tok",
    1: "n_group n_groups topk_group first_k_dense_replace",
    0: "num_kv_shared_layers",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
_WAVES = {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_feat_extract_layers": 2}
_LATENT = {"head_dim": 8, "qk_head_dim": 16}
# What the rules above cannot work out.
SPECIAL = {
    **dict.fromkeys(("wav2vec2", "hubert", "wavlm", "unispeech", "wav2vec2-conformer"), _WAVES),
    **{name: {"depths": [1, 1], "num_heads": [2, 2], "window_size": 2} for name in ("swin", "swinv2")},
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), _LATENT),
    "whisper": {"max_source_positions": 10, "suppress_tokens": None, "begin_suppress_tokens": None},
    **{name: {"decoder_start_token_id": 1} for name in ("t5", "longt5", "switch_transformers")},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "mamba2": {"num_heads": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "attention_layers": ["global", "local"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
}
HEADS = (
    auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_MAPPING_NAMES,
)


def shrunk(settings):
    small = {}
    for name, value in settings.items():
        if name in SMALL and type(value) is int:
            value = SMALL[name]
        elif name.endswith(("dropout", "dropout_prob", "dropout_rate", "pdrop", "drop_path_rate")):
            value = 0.1
        elif name.endswith("token_id") and value is not None:
            value = 1
        elif name in ("out_features", "out_indices"):
            value = None
        elif name.endswith(("layer_types", "block_type")) and value:
            kinds = list(dict.fromkeys(value))
            value = [kinds[0], kinds[-1]]
        elif name.endswith(("config", "encoder", "decoder")) and isinstance(value, dict):
            value = shrunk(value)
        small[name] = value
    return small


def configuration(name, **changes):
    kind = transformers.CONFIG_MAPPING[name]
    return kind(**shrunk(kind().to_dict()) | SPECIAL.get(name, {}) | changes)


def model_class(name):
    found = next(head[name] for head in HEADS if name in head)
    return getattr(transformers, found if isinstance(found, str) else found[0])


def build(name, **changes):
    return model_class(name)(configuration(name, **changes))


def text():
    """A padded batch with labels."""
    tokens = torch.randint(3, VOCABULARY, (2, LENGTH))
    mask = torch.arange(LENGTH) < torch.tensor([[LENGTH], [LENGTH - 3]])
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens}


def batch(model):
    config, kind = model.config, model.main_input_name
    if kind == "input_ids":
        inputs = text()
    elif kind == "pixel_values":
        size = getattr(config, "image_size", 32)
        inputs = {kind: torch.randn(2, 3, *((size, size) if isinstance(size, int) else size))}
    elif kind == "input_values":
        inputs = {kind: torch.randn(2, 400)}
    else:
        inputs = {kind: torch.randn(2, config.num_mel_bins, 2 * config.max_source_positions)}
    if type(model).__name__.endswith("Model") and "LMHead" not in type(model).__name__:
        inputs.pop("labels", None)
    elif kind != "input_ids":
        inputs["labels"] = text()["labels"]
    return inputs


def loss_of(model, **options):
    device = next(model.parameters()).device
    output = model(**{name: tensor.to(device) for name, tensor in batch(model).items()}, **options)
    if getattr(output, "loss", None) is not None:
        return output.loss
    return (output[0].float() * torch.randn(output[0].shape).to(device)).mean()


def job(name, *, bf16=False, reentrant=False, device="cpu", **changes):
    def autocast_loss(model):
        with torch.autocast(device, torch.bfloat16, enabled=bf16):
            return loss_of(model)

    def run(checkpointed):
        model = build(name, **changes).to(device)
        if checkpointed:
            turn_on(model, reentrant)
        return train(model, autocast_loss)

    return run


def wrapped(name, checkpointed, **changes):
    """Torch's wrapper around each layer, as FSDP jobs have it. transformers then keeps its KV cache on."""
    model = build(name, **changes)
    if checkpointed:
        wrap_layers(model)
    return train(model, loss_of)


def wrap_layers(model):
    apply_activation_checkpointing(model, check_fn=lambda part: isinstance(part, GradientCheckpointingLayer))


def turn_on(model, reentrant=False):
    """transformers 5 renamed the switch, and warns about the old name."""
    switch = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    switch({"use_reentrant": reentrant})
