"""A byte-level tokenizer and a chat template, built in code."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

BOS, EOS, PAD = "<s>", "</s>", "<pad>"

# Whole words take their leading space, as in real vocabularies, so a token can straddle a turn's start.
_WORDS = "What is the content of this image A a cat dog red blue Yes No It It's picture Describe"

_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message['role'] | upper }}: "
    "{% if message['content'] is string %}{{ message['content'] }}"
    "{% else %}{% for part in message['content'] %}"
    "{% if part['type'] == 'text' %}{{ part['text'] }}VIDEO{% else %}{{ 'IMAGE\\n' }}{% endif %}"
    "{% endfor %}{% endif %}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)


def chat_template(image="<image>", video=None):
    branch = "{% elif part['type'] == 'video' %}{{ 'MARK\\n' }}".replace("MARK", video) if video else ""
    return _TEMPLATE.replace("IMAGE", image).replace("VIDEO", branch)


def byte_tokenizer(*special, bos=True, **named_special):
    """`named_special` become attributes, such as `tokenizer.image_token`. `bos` starts each text with one."""
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = []
    for word in [space + word for word in _WORDS.split() for space in ("Ġ", "")]:
        for end in range(2, len(word) + 1):
            if word[:end] not in tokens:
                tokens.append(word[:end])
                merges.append((word[: end - 1], word[end - 1]))
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([BOS, EOS, PAD, *special, *named_special.values()])
    if bos:
        backend.post_processor = processors.TemplateProcessing(
            single=f"{BOS} $A", special_tokens=[(BOS, backend.token_to_id(BOS))]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=BOS if bos else None,
        eos_token=EOS,
        pad_token=PAD,
        extra_special_tokens=named_special,
        model_input_names=["input_ids", "attention_mask"],
    )
