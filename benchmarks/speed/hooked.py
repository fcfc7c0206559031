"""transformers with hooks: no logits that it does not need, and no block past the one that it reads."""

from contextlib import ExitStack, suppress
from typing import Any

import PIL.Image
import torch
import transformers as hf

from benchmarks.speed.workloads import Model, Output, Workload, chat_text


class _FarEnoughError(Exception):
    pass


class Hooked:
    def __init__(self, model: Model, batch_size: int = 1, **loading: Any) -> None:
        self.batch_size, self._model = batch_size, model
        self._processor = hf.AutoProcessor.from_pretrained(model.path, padding_side="right")
        self._network = hf.AutoModelForImageTextToText.from_pretrained(
            model.path, dtype=model.dtype, **loading
        )
        self._network.to("cuda" if torch.cuda.is_available() else "cpu")

    def run(self, workload: Workload, images: list[PIL.Image.Image]) -> list[Output]:
        rows = [
            (image, chat_text(self._processor, prompt)) for image in images for prompt in workload.prompts
        ]
        batches = [rows[start : start + self.batch_size] for start in range(0, len(rows), self.batch_size)]
        return [output for batch in batches for output in self._run_batch(workload, batch)]

    @torch.inference_mode()
    def _run_batch(self, workload: Workload, batch: list[tuple[PIL.Image.Image, str]]) -> list[Output]:
        inputs = self._inputs(batch)
        lengths = inputs["attention_mask"].sum(1).tolist()
        modules, seen = self._modules(workload), []

        def keep(module: torch.nn.Module, args: object, output: torch.Tensor) -> None:
            seen.append(output)
            if module is modules[-1] and not workload.new_tokens:
                raise _FarEnoughError

        with ExitStack() as hooks, suppress(_FarEnoughError):
            for module in modules:
                hooks.enter_context(module.register_forward_hook(keep))
            if workload.new_tokens:
                ids = self._network.generate(**inputs, max_new_tokens=workload.new_tokens, do_sample=False)
                rows = torch.cat(seen[1:], dim=1).cpu()
                return [Output(n, ids[i, n:].tolist(), [rows[i]]) for i, n in enumerate(lengths)]
            self._network.model(**inputs, use_cache=False)
        if workload.rows == "last":
            return [Output(n, [], [seen[0][i, n - 1 : n].cpu()]) for i, n in enumerate(lengths)]
        on_host = [layer.cpu() for layer in seen]
        return [Output(n, [], [layer[i] for layer in on_host]) for i, n in enumerate(lengths)]

    def _inputs(self, batch: list[tuple[PIL.Image.Image, str]]) -> Any:
        return self._processor(
            text=[text for _, text in batch],
            images=[[image] for image, _ in batch],
            padding=True,
            return_tensors="pt",
            **self._model.processor_args,
        ).to(self._network.device, self._network.dtype)

    def _modules(self, workload: Workload) -> list[Any]:
        decoder, children = self._network.get_decoder(), dict(self._network.model.named_children())
        if workload.point == "projector":
            return [children.get("connector") or children["multi_modal_projector"]]
        if workload.point == "final":
            return [decoder.norm]
        return [decoder.layers[index] for index in workload.layers(self._model)]


class Attending(Hooked):
    """Each head's share of the generated tokens' attention on the image. Only the decoder is made eager."""

    def __init__(self, model: Model) -> None:
        super().__init__(model, attn_implementation={"text_config": "eager", "vision_config": "sdpa"})

    @torch.inference_mode()
    def _run_batch(self, workload: Workload, batch: list[tuple[PIL.Image.Image, str]]) -> list[Output]:
        inputs = self._inputs(batch)
        length = inputs["input_ids"].shape[1]
        result = self._network.generate(
            **inputs,
            max_new_tokens=workload.new_tokens,
            do_sample=False,
            output_attentions=True,
            return_dict_in_generate=True,
        )
        in_image = (inputs["input_ids"] == self._network.config.image_token_id)[:, None, None]
        steps = [(torch.cat(layers, 2)[..., :length] * in_image).sum(-1) for layers in result.attentions[1:]]
        shares = torch.stack(steps).mean(0).cpu()
        return [
            Output(length, ids[length:].tolist(), list(share.T[:, None]))
            for ids, share in zip(result.sequences, shares, strict=True)
        ]
