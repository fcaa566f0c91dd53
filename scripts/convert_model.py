"""Fetch a SmolLM2 model from huggingface.co and write it as an 8-bit GGUF file for llama.cpp.

conda-forge's llama.cpp has no converter, and the upstream one needs PyTorch.
Usage: convert_model.py REPOSITORY OUTPUT.gguf
"""

import json
import sys
import tempfile
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  (teaches NumPy the bfloat16 of the weights)
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file


def describe_architecture(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)


def describe_tokenizer(writer, config, tokenizer):
    by_id = {number: token for token, number in tokenizer["model"]["vocab"].items()}
    control_ids = {token["id"] for token in tokenizer["added_tokens"]}
    ids = range(len(by_id))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([by_id[number] for number in ids])
    writer.add_token_types(
        [gguf.TokenType.CONTROL if number in control_ids else gguf.TokenType.NORMAL for number in ids]
    )
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_add_bos_token(False)
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])


def interleave_rotary_halves(matrix, head_size):
    """The checkpoint rotates row i of a head with row i + half; llama.cpp rotates neighbouring rows."""
    rows = np.arange(len(matrix))
    within_head = rows % head_size
    return matrix[rows - within_head + within_head // 2 + within_head % 2 * (head_size // 2)]


def add_weights(writer, config, weights):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    eight_bits = gguf.GGMLQuantizationType.Q8_0
    for source_name, stored in weights.items():
        name = names.get_name(source_name, try_suffixes=[".weight"])
        tensor = stored.astype(np.float32)
        if name.endswith(("attn_q.weight", "attn_k.weight")):
            tensor = interleave_rotary_halves(tensor, head_size)
        if tensor.ndim == 1:
            writer.add_tensor(name, tensor)
        else:
            writer.add_tensor(name, gguf.quantize(tensor, eight_bits), raw_dtype=eight_bits)


def convert(repository, output):
    with tempfile.TemporaryDirectory() as folder:
        config_file, tokenizer_file, weights_file = (
            Path(hf_hub_download(repository, name, local_dir=folder))
            for name in ("config.json", "tokenizer.json", "model.safetensors")
        )
        config = json.loads(config_file.read_bytes())
        writer = gguf.GGUFWriter(output, "llama")
        describe_architecture(writer, config)
        describe_tokenizer(writer, config, json.loads(tokenizer_file.read_bytes()))
        add_weights(writer, config, load_file(weights_file))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    convert(*sys.argv[1:])
