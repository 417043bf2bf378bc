"""llama.cpp's real server on loopback, with a Llama of random weights that is made on the spot."""

import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import pytest

_CONTROL = ("<unk>", "<s>", "</s>")
_WORDS, _FIRST_WORD = 500, ord("\N{CJK UNIFIED IDEOGRAPH-4E00}")


@dataclass
class LlamaServer:
    url: str
    pid: int


def llama_program():
    """`make servers` installs it under .venv/llama. It may also be on PATH."""
    program = shutil.which("llama-server", path=f"{sys.prefix}/llama/bin:{os.environ['PATH']}")
    return program or pytest.skip("llama.cpp's llama-server is not installed: run `make servers`")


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


def llama_command(model, *flags):
    """For a scenario's `models`, with a `max_batch`."""
    where = ["--host", "{host}", "--port", "{port}", "--offline"]
    return [
        llama_program(),
        "-m",
        str(model),
        *where,
        "-t",
        "{cores}",
        "-np",
        "{max_batch}",
        *map(str, flags),
    ]


@contextmanager
def llama_server(model, *flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        llama_program(),
        "-m",
        model,
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--offline",
        "-t",
        1,
        *flags,
    ]
    log = Path(model).with_name(f"llama-{port}.log")
    with (
        log.open("w") as output,
        subprocess.Popen(map(str, command), stdout=output, stderr=output) as process,
    ):
        try:
            deadline = time.monotonic() + 60
            while not _healthy(port):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.05)
            yield LlamaServer(f"http://127.0.0.1:{port}/v1", process.pid)
        finally:
            process.kill()


def _healthy(port):
    with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
        return True
    return False
