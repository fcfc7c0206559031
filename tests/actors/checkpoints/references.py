"""What the published models compute, from their own files. Nothing here comes from vlmtap.

`turns` alternate between the user and the assistant, and the image opens the first.
"""

import json
import math
import re
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer
from torchvision.transforms.v2 import functional as transforms

from tests.actors.checkpoints import networks
from tests.actors.checkpoints.builders import PATCH, SIDE
from tests.actors.checkpoints.networks import under

GRID = SIDE // PATCH
CLIP = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
SIGLIP = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
VICUNA_SYSTEM = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)
INTERNVL_SYSTEM = "你是书生·万象，英文名是InternVL，是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"  # noqa: E501, RUF001


@dataclass
class Expected:
    text_ids: list[int]
    """The prompt without its image."""
    tower_features: torch.Tensor
    """The projector's input."""
    image_embeds: torch.Tensor
    rows: dict[str, torch.Tensor]
    """`vision.1`, `projector`, `layer.1` and `final`."""

    @property
    def tokens(self):
        return len(self.text_ids) + len(self.image_embeds)


def original_llava(folder, tower_folder, image, *turns):
    config, weights = _config(folder), _weights(folder)
    anyres = config["image_aspect_ratio"] == "anyres"
    image = Image.fromarray(image)
    if anyres:
        canvas = _best_canvas(image, config["image_grid_pinpoints"])
        tiles = [_resize(image, SIDE, SIDE), *_tiles(canvas)]
        tower = under("model.vision_tower.vision_tower.", weights)
    else:
        square = _centred(image, (max(image.size),) * 2, (122, 116, 104))
        tiles, tower = [_resize(square, SIDE, SIDE)], _weights(tower_folder)
    states = networks.contrastive_tower(tower, _normalise(tiles, *CLIP))
    features = states[config["mm_vision_select_layer"]]
    if config["mm_vision_select_feature"] == "patch":
        features = features[:, 1:]
    projected = _project(weights, features)
    embeds = projected[0]
    if anyres:
        embeds = torch.cat([embeds, _unpad(projected[1:], canvas, image, weights["model.image_newline"])])

    pieces = SentencePieceProcessor(str(folder / "tokenizer.model"))
    question, *follow_up = turns
    if config["architectures"] == ["LlavaMistralForCausalLM"]:
        before, after = "[INST] ", f"\n{question} [/INST]"
    else:
        before, after = f"{VICUNA_SYSTEM} USER: ", f"\n{question} ASSISTANT:"
    assert not follow_up
    before, after = [pieces.bos_id(), *pieces.encode(before)], pieces.encode(after)
    return _finish(weights, before, after, states, features, projected, embeds)


def tarsier(folder, image, question):
    config, weights = _config(folder), _weights(folder)
    clip = config["vision_config"]["model_type"] == "clip_vision_model"
    image = Image.fromarray(image)
    image = image.resize((max(image.size),) * 2).resize((SIDE, SIDE))
    pixels = _normalise([image], *(CLIP if clip else SIGLIP))
    states = networks.contrastive_tower(under("vision_tower.", weights), pixels)
    layers = np.atleast_1d(config["vision_feature_layer"])
    features = torch.cat([states[layer][:, -(GRID**2) :] for layer in layers], dim=-1)
    projected = networks.mlp(under("multi_modal_projector.", weights), "linear_1", "linear_2", features)

    language = under("language_model.", weights)
    table = language["model.embed_tokens.weight"]
    rows = []
    for line in projected[0].split(GRID):
        rows += [*line, table[config["image_newline_idx"]]]
    embeds = torch.stack([*rows, table[config["image_new_idx"]]])
    before, after = _encode(folder, "USER: ", f"\n{question} ASSISTANT: ")
    return _finish(language, before, after, states, features, projected, embeds)


def joined(folder, tower_folder, projector_file, image, *turns):
    tower, image = _weights(tower_folder), Image.fromarray(image)
    if _config(tower_folder)["model_type"] == "clip":
        width, height = (int(SIDE * side / min(image.size)) for side in image.size)
        left, top = (width - SIDE) // 2, (height - SIDE) // 2
        pixels = _normalise([_resize(image, width, height).crop((left, top, left + SIDE, top + SIDE))], *CLIP)
    else:
        pixels = _normalise([_resize(image, SIDE, SIDE)], *SIGLIP)
    states = networks.contrastive_tower(tower, pixels)
    features = states[-2][:, -(GRID**2) :]
    projected = _project(torch.load(projector_file), features)
    text = f"\n{turns[0]}\nASSISTANT:"
    for answer, question in zip(turns[1::2], turns[2::2], strict=True):
        text += f" {answer}</s>\nUSER: {question}\nASSISTANT:"
    before, after = _encode(folder, "USER: ", text)
    return _finish(_weights(folder), before, after, states, features, projected, projected[0])


def original_internvl(folder, image, question):
    config, weights, image = _config(folder), _weights(folder), Image.fromarray(image)
    most = config["max_dynamic_patch"]
    grids = [(c, r) for c in range(1, most + 1) for r in range(1, most + 1) if c * r <= most]
    error = {grid: abs(image.width / image.height - grid[0] / grid[1]) for grid in grids}
    closest = sorted((grid for grid in grids if error[grid] == min(error.values())), key=math.prod)
    filled = [grid for grid in closest if image.width * image.height > SIDE**2 * math.prod(grid) / 2]
    columns, rows = filled[-1] if filled else closest[0]
    tiles = _tiles(_resize(image, columns * SIDE, rows * SIDE))
    if len(tiles) > 1:
        tiles.append(_resize(image, SIDE, SIDE))
    states = networks.internvit(weights, _normalise(tiles, *IMAGENET))
    grid = states[-1][:, 1:].unflatten(1, (GRID, GRID))
    features = torch.cat([grid[:, y::2, x::2] for y in (0, 1) for x in (0, 1)], dim=-1).flatten(1, 2)
    projected = networks.mlp(
        weights, "mlp1.1", "mlp1.3", networks.layer_norm(weights, "mlp1.0", features, 1e-5)
    )

    before = f"<|im_start|>system\n{INTERNVL_SYSTEM}<|im_end|>\n<|im_start|>user\n<img>"
    after = f"</img>\n{question}<|im_end|>\n<|im_start|>assistant\n"
    if (folder / "tokenizer.model").exists():
        before, after = [1, *internlm2_ids(folder, before)], internlm2_ids(folder, after)
    else:
        before, after = _encode(folder, before, after)
    language = under("language_model.", weights)
    return _finish(language, before, after, states, features, projected, projected.flatten(0, 1))


def internlm2_ids(folder, text):
    added = json.loads((folder / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    special = {token["content"]: int(index) for index, token in added.items()}
    pieces = SentencePieceProcessor(str(folder / "tokenizer.model"))
    parts = re.split(f"({'|'.join(map(re.escape, special))})", text)
    return [
        index for part in parts for index in ([special[part]] if part in special else pieces.encode(part))
    ]


def _finish(weights, before, after, states, features, projected, embeds):
    table = weights.get("model.embed_tokens.weight", weights.get("model.tok_embeddings.weight"))
    outputs = networks.decoder(weights, torch.cat([table[before], embeds, table[after]]))
    rows = {
        "vision.1": states[2].flatten(0, 1),
        "projector": projected.flatten(0, 1),
        "layer.1": outputs[1],
        "final": outputs[-1],
    }
    return Expected(before + after, features.flatten(0, 1), embeds, rows)


def _project(weights, features):
    if "model.mm_projector.weight" in weights:
        return networks.linear(weights, "model.mm_projector", features)
    return networks.mlp(weights, "model.mm_projector.0", "model.mm_projector.2", features)


def _best_canvas(image, sizes):
    """The image on the black canvas that keeps most of its pixels and, among those, wastes fewest."""

    def scale(size):
        return min(size[0] / image.width, size[1] / image.height)

    def merit(size):
        kept = min(math.prod(int(side * scale(size)) for side in image.size), math.prod(image.size))
        return kept, -math.prod(size)

    size = max(sizes, key=merit)
    fitted = (min(math.ceil(side * scale(size)), limit) for side, limit in zip(image.size, size, strict=True))
    return _centred(_resize(image, *fitted), size, (0, 0, 0))


def _unpad(tiles, canvas, image, newline):
    lines = tiles.unflatten(1, (GRID, GRID)).split(canvas.width // SIDE)
    grid = torch.cat([torch.cat(list(line), dim=1) for line in lines])
    rows, columns, _ = grid.shape
    if image.width / image.height > columns / rows:
        margin = (rows - int(image.height * (columns / image.width))) // 2
        grid = grid[margin : rows - margin]
    else:
        margin = (columns - int(image.width * (rows / image.height))) // 2
        grid = grid[:, margin : columns - margin]
    return torch.cat([torch.cat([line, newline[None]]) for line in grid])


def _resize(image, width, height):
    """Bicubic, with the 8-bit rounding of transformers' image processors. Pillow's differs by one level."""
    bicubic = transforms.InterpolationMode.BICUBIC
    return transforms.to_pil_image(
        transforms.resize(transforms.pil_to_tensor(image), [height, width], bicubic)
    )


def _centred(image, size, colour):
    canvas = Image.new("RGB", tuple(size), colour)
    canvas.paste(image, ((canvas.width - image.width) // 2, (canvas.height - image.height) // 2))
    return canvas


def _tiles(image):
    corners = [(x, y) for y in range(0, image.height, SIDE) for x in range(0, image.width, SIDE)]
    return [image.crop((x, y, x + SIDE, y + SIDE)) for x, y in corners]


def _normalise(tiles, mean, deviation):
    pixels = torch.from_numpy(np.stack(tiles)) / 255
    return ((pixels - torch.tensor(mean)) / torch.tensor(deviation)).permute(0, 3, 1, 2)


def _encode(folder, before, after):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return tokenizer.encode(before).ids, tokenizer.encode(after, add_special_tokens=False).ids


def _config(folder):
    return json.loads((folder / "config.json").read_text())


def _weights(folder):
    if (folder / "model.safetensors").exists():
        return load_file(folder / "model.safetensors")
    return {name: value for shard in folder.glob("*.bin") for name, value in torch.load(shard).items()}
