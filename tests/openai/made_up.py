"""Made-up models whose answers are known, and small templates in the manner of real families'."""

import json

import numpy as np
from gguf.gguf_writer import GGUFWriter

END = "<|im_end|>"
END_ID = 256
NORMAL, CONTROL, USER_DEFINED, BYTE = 1, 3, 4, 6


def template(call="", opening="", before=""):
    """Turns as `role: text`. `call` shows one call of `f`, and `opening` follows `assistant: ` at the end."""
    return (
        before
        + "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}: {{ m.content }}"
        + ("{% for c in m.tool_calls or [] %}{% set f = c.function %}" + call + "{% endfor %}" if call else "")
        + "<|im_end|>{% endfor %}{% if add_generation_prompt %}assistant: "
        + opening
        + "{% endif %}"
    )


JSON_CALL = '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>'
XML_CALL = (
    "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments | items %}"
    "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)
PLAIN = template()
# This model opens its own reasoning, if it may, and writes calls as JSON.
THINKS = template(JSON_CALL, "{{ '<think></think>\\n' if enable_thinking is false }}")
# This one finds its reasoning opened by the prompt, and writes calls as XML.
MADE_TO_THINK = template(XML_CALL, "{{ '<think></think>\\n' if enable_thinking is false else '<think>\\n' }}")
# A call that goes wrong only once a stream has begun to send it.
BROKEN_CALL = ['<tool_call>\n{"name": "weather", "arguments": {"city": "', "Llanfair" * 20, '" oops}}\n</tool_call>']


def json_call(name="lamp", /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def write_model(path, tokens, kinds, embedding, head, chat_template, keys=None, context=2048):
    """A llama whose layer adds nothing, so that the head alone maps each token to the next."""
    width = head.shape[1]
    writer = GGUFWriter(path, "llama")
    writer.add_context_length(context)
    writer.add_embedding_length(width)
    writer.add_block_count(1)
    writer.add_feed_forward_length(32)
    writer.add_head_count(width // 64)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_eos_token_id(END_ID)
    writer.add_add_bos_token(False)
    writer.add_add_space_prefix(False)
    if chat_template:
        writer.add_chat_template(chat_template)
    adders = {int: writer.add_int32, float: writer.add_float32, str: writer.add_string, list: writer.add_array}
    for key, value in (keys or {}).items():
        adders[type(value)](key, value)
    writer.add_tensor("token_embd.weight", embedding)
    writer.add_tensor("output.weight", head)
    for name in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"]:
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    shapes = dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_output"], (width, width))
    for name, shape in (shapes | {"ffn_gate": (32, width), "ffn_up": (32, width), "ffn_down": (width, 32)}).items():
        writer.add_tensor(f"blk.0.{name}.weight", np.zeros(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def reciting(path, script, chat_template, control=(), fallback=None, after=None, repeats=False, **options):
    """A model that answers with the pieces of `script`, which are tokens 257 on, and then ends or `repeats`.

    Those in `control` are control tokens. Where the next piece is barred, it takes `fallback` if it can, and ends.
    `after` maps a piece that may end a prompt to the script that answers it instead. All other text is read as bytes.
    """
    scripts = [[None, *script], *([cue, *pieces] for cue, pieces in (after or {}).items())]
    pieces = [piece for pieces in scripts for piece in pieces if piece] + ([fallback] if fallback else [])
    assert len(set(pieces)) == len(pieces) < 64 and all(len(piece) > 1 for piece in pieces)
    tokens = [f"<0x{byte:02X}>" for byte in range(256)] + [END, *pieces]
    kinds = [BYTE] * 256 + [CONTROL]
    kinds += [CONTROL if piece in control else USER_DEFINED if piece in (after or {}) else NORMAL for piece in pieces]

    # Each piece has a dimension to itself, and all other tokens share the first.
    def state(piece):
        return 0 if piece is None else 1 + pieces.index(piece)

    embedding, head = np.zeros((2, len(tokens), 64), np.float32)
    embedding[np.arange(len(tokens)), [0] * 257 + [state(piece) for piece in pieces]] = 1
    # Under a grammar, these close a string, an object and a list soonest.
    head[ord("}")], head[ord('"')], head[ord("]")], head[list(b" \n\t")] = 0.5, 0.4, 0.3, -1
    if fallback:
        head[tokens.index(fallback)] = 3
        head[END_ID, state(fallback)] = 8
    for steps in scripts:
        for piece, following in zip(steps, [*steps[1:], steps[1] if repeats else END], strict=True):
            head[tokens.index(following), state(piece)] = 8
    write_model(path, tokens, kinds, embedding, head, chat_template, **options)
    return path
