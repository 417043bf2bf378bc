"""Write a small Llama of random weights as chat.gguf, beside this file. It needs `pip install gguf`.

Its answers mean nothing, but llama.cpp does real work on them, so it serves to try migload on any machine.
"""

from pathlib import Path

import gguf
import numpy as np

_CONTROL = ("<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>")
_WORDS, _FIRST_WORD = 500, ord("\N{CJK UNIFIED IDEOGRAPH-4E00}")


def write_model(path, width=128, layers=2):
    """Prompts are read byte by byte. Answers are words of one character, which read back as one token."""
    pieces = dict.fromkeys(_CONTROL, gguf.TokenType.CONTROL) | {"<unk>": gguf.TokenType.UNKNOWN}
    pieces |= {f"<0x{byte:02X}>": gguf.TokenType.BYTE for byte in range(256)}
    pieces |= {chr(_FIRST_WORD + number): gguf.TokenType.NORMAL for number in range(_WORDS)}
    file = gguf.GGUFWriter(path, "llama")
    settings = {
        "context_length": 8192,
        "embedding_length": width,
        "feed_forward_length": 2 * width,
        "block_count": layers,
        "head_count": width // 64,
        "layer_norm_rms_eps": 1e-6,
        "tokenizer_model": "llama",
        "token_list": list(pieces),
        "token_types": list(pieces.values()),
        "token_scores": [0.0] * len(pieces),
        "sep_token_id": _CONTROL.index("</s>"),
    }
    for key, value in settings.items():
        getattr(file, f"add_{key}")(value)
    shapes = {"token_embd": (len(pieces), width), "output": (len(pieces), width), "output_norm": (width,)}
    block = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (width, width))
    block |= dict.fromkeys(("ffn_gate", "ffn_up"), (2 * width, width)) | {"ffn_down": (width, 2 * width)}
    block |= dict.fromkeys(("attn_norm", "ffn_norm"), (width,))
    shapes |= {f"blk.{layer}.{name}": shape for layer in range(layers) for name, shape in block.items()}
    rng = np.random.default_rng(1)
    for name, shape in shapes.items():
        values = rng.normal(0, 1 if name == "output" else 0.05, shape) if shape[1:] else np.ones(shape)
        if name == "output":
            values[:-_WORDS] = 0
        file.add_tensor(f"{name}.weight", values.astype(np.float32))
    for write in (
        file.write_header_to_file,
        file.write_kv_data_to_file,
        file.write_tensors_to_file,
        file.close,
    ):
        write()
    return path


if __name__ == "__main__":
    print(write_model(Path(__file__).with_name("chat.gguf"), width=256, layers=4))
