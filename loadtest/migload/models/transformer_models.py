"""Built-in and Hugging Face models, through the transformers library."""

import inspect
import re
from pathlib import Path
from typing import Any

import torch
import transformers

from migload.common.errors import BadInput
from migload.models.pooling import Pooling, listed_modules, load_pooling
from migload.models.signature import DEFAULT_LENGTH, Tensor, parse_inputs
from migload.scenario.servers import ModelSpec
from migload.scenario.sources import BUILTINS, Builtin, local_folder

_TEXT_ENCODERS = ("bert", "distilbert")
# These heads exist for pre-training, and would answer with a score for every word at every position.
_TRAINING_HEADS = ("ForMaskedLM", "ForPreTraining")
_GENERATING_HEADS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_IMAGE_SIDE = 224
# One second at the 16 kHz that speech models take.
_AUDIO_SAMPLES = 16_000


class ServedTransformer(torch.nn.Module):  # type: ignore[misc]
    """A transformers model that returns only what a client would ask for."""

    def __init__(self, model: Any, pooling: Pooling | None = None, *, generates: bool = False) -> None:
        super().__init__()
        self.model, self.pooling, self.generates = model, pooling, generates
        self.notes: list[str] = []
        """What the output is, where a user might expect another."""
        takes_cache = "use_cache" in inspect.signature(model.forward).parameters
        self.options = {"use_cache": False} if takes_cache else {}

    def forward(self, **inputs: Any) -> dict[str, Any]:
        outputs = self.model(**inputs, **self.options)
        if self.generates:
            return {"next_token_logits": outputs.logits[:, -1]}
        if self.pooling:
            states = outputs.last_hidden_state
            mask = inputs.get("attention_mask", torch.ones_like(states[..., 0]))
            return {"embedding": self.pooling(states, mask)}
        tensors = {key: value for key, value in outputs.items() if isinstance(value, torch.Tensor)}
        has_head = any("logits" in key for key in tensors)
        return {key: value for key, value in tensors.items() if not (has_head and "hidden_state" in key)}


def load_transformer(
    spec: ModelSpec, inputs: list[Tensor]
) -> tuple[ServedTransformer, list[Tensor], list[Path]]:
    """The model, its inputs (the usual ones unless given), and the local files that it came from."""
    builtin = BUILTINS.get(spec.source.lower())
    folder = None if builtin else local_folder(spec)
    source = str(folder or spec.source)
    try:
        served = _builtin(builtin, spec.pretrained) if builtin else _pretrained(source, spec.pooling)
    except BadInput:
        raise
    except ImportError as error:
        missing = re.search(r"requires the (\S+) library", str(error))
        raise BadInput(
            f"it needs a package. Run `pip install {missing[1].lower()}`, and export it again. "
            "Any torchvision that comes with it must be from the same index as your torch."
            if missing
            else f"it needs a package that is missing: {' '.join(str(error).split())[:500]}"
        ) from error
    except (OSError, ValueError) as error:
        raise BadInput(
            f"transformers cannot load it: {' '.join(str(error).split())[:500]}\n"
            f"Check the name and the network. These need no download: {', '.join(BUILTINS)}."
        ) from error
    files = sorted(file for file in folder.iterdir() if file.is_file()) if folder else []
    return served, inputs or _usual_inputs(served), files


def _builtin(builtin: Builtin, pretrained: bool) -> ServedTransformer:
    is_text = builtin.architecture in _TEXT_ENCODERS
    kind = transformers.AutoModel if is_text else transformers.AutoModelForImageClassification
    if pretrained:
        model = kind.from_pretrained(builtin.hub_name, dtype=torch.float32)
    else:
        model = kind.from_config(transformers.AutoConfig.for_model(builtin.architecture, **builtin.settings))
    return ServedTransformer(model, Pooling() if is_text else None)


def _pretrained(source: str, pooled: bool) -> ServedTransformer:
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    pooling = load_pooling(source) if pooled else None
    head = next(iter(config.architectures or []), "")
    if config.model_type == "timm_wrapper":
        head = "TimmWrapperForImageClassification"
    if head.endswith(_TRAINING_HEADS) or not hasattr(transformers, head) or (pooling and "For" in head):
        head = "AutoModel"
    model = getattr(transformers, head).from_pretrained(source, dtype=torch.float32, trust_remote_code=False)
    served = ServedTransformer(model, pooling, generates=head.endswith(_GENERATING_HEADS))
    if pooling:
        served.notes.append(f"It includes the model's own {', then '.join(pooling.steps)}.")
    elif served.generates:
        served.notes.append(
            "A request is one forward pass, which gives the next token. "
            "Generating or transcribing a text takes a pass for each of its tokens."
        )
    elif listed_modules(source):
        served.notes.append(
            "It leaves out the model's sentence-transformers pooling, and so returns a vector for each "
            "token. For one embedding, add --pooling to `migload export`, or `pooling: true` under 'models'."
        )
    return served


def _usual_inputs(served: ServedTransformer) -> list[Tensor]:
    specs = _main_inputs(served)
    decodes = "decoder_input_ids" in inspect.signature(served.model.forward).parameters
    if decodes and not type(served.model).__name__.endswith("Classification"):
        specs["decoder_input_ids"] = "int64:batch,target_seq=16"
    return parse_inputs(specs)


def _main_inputs(served: ServedTransformer) -> dict[str, str]:
    config, main = served.model.config, served.model.main_input_name
    if config.model_type == "timm_wrapper":
        return {main: f"float32:batch,{','.join(map(str, config.pretrained_cfg['input_size']))}"}
    if config.model_type == "whisper":
        # Its encoder takes exactly 30 s of audio, and halves the number of frames.
        return {main: f"float32:batch,{config.num_mel_bins},{2 * config.max_source_positions}"}
    if main == "input_values":
        return {main: f"float32:batch,samples={_AUDIO_SAMPLES}"}
    if main == "pixel_values":
        config = getattr(config, "encoder", config)
        side = getattr(config, "image_size", _IMAGE_SIDE)
        height, width = side if isinstance(side, list | tuple) else (side, side)
        return {main: f"float32:batch,{getattr(config, 'num_channels', 3)},{height},{width}"}
    if main != "input_ids":
        decoder = " --input decoder_input_ids:int64:batch,target_seq=16" * config.is_encoder_decoder
        raise BadInput(
            "migload does not know the shape of its inputs. Name them, with the sizes that its processor "
            f"gives, under the model's 'inputs', or like "
            f"`migload export SOURCE --input {main}:float32:batch,frames=1000,80{decoder}`."
        )
    length = min(DEFAULT_LENGTH, getattr(config, "max_position_embeddings", DEFAULT_LENGTH))
    specs = dict.fromkeys(("input_ids", "attention_mask"), f"int64:batch,seq={length}")
    if not served.pooling and getattr(config, "type_vocab_size", 0) > 1:
        specs["token_type_ids"] = specs["input_ids"]
    return specs
