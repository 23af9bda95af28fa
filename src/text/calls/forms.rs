//! The record of each form of call.

use super::{Body, CallForm, Grouping, Id, Named, Notation, Tags};

/// Signs are tried in this order, so a form comes before those whose signs are a part of its own.
pub(crate) static FORMS: [&CallForm; 19] = [
    &GEMMA,
    &GLM,
    &SEED,
    &QWEN_XML,
    &FUNCTIONARY,
    &MINIMAX_XML,
    &GRANITE,
    &HERMES,
    &MISTRAL_WITH_ID,
    &MISTRAL,
    &MISTRAL_LIST,
    &LLAMA,
    &NEMOTRON,
    &APRIEL,
    &MINIMAX_JSON,
    &KIMI,
    &DEEPSEEK,
    &GIGACHAT,
    &LFM2,
];

/// Signs of forms that have no record, so that a refusal can name them.
pub(super) const UNREAD: [(&str, &str); 7] = [
    ("<|channel|>", "a relative of Harmony"),
    ("DSML", "DeepSeek's DSML"),
    ("<|START_ACTION|>", "Command R's actions"),
    ("<|tools_prefix|>", "Apertus"),
    (">>>all", "Functionary 3.2"),
    ("functools[", "FireFunction"),
    ("<start_function_call>", "FunctionGemma"),
];

/// For a model that must call a tool, and whose template shows no form at all.
pub(crate) static PLAIN_JSON: CallForm =
    CallForm { name: "plain JSON", bare: true, grouping: Grouping::Joined(""), ..JSON };

const JSON: CallForm = CallForm {
    name: "",
    signs: &[],
    open: "",
    other_open: "",
    close: "",
    bare: false,
    grouping: Grouping::Apart,
    gap: "",
    body: Body::Object { arguments: "arguments", with_id: false },
};

const NAME_THEN_JSON: Named =
    Named { before_name: "", before_id: "", id: Id::Absent, after_name: "", arguments: Notation::Json, end: "" };

/// `<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>`
static HERMES: CallForm =
    CallForm { name: "Hermes", signs: &["<tool_call>"], open: "<tool_call>", close: "</tool_call>", gap: "\n", ..JSON };

const fn function_and_parameters(padded: bool) -> Body {
    let tags = Tags { key_open: "<parameter=", key_close: ">", value_open: "", value_close: "</parameter>", padded };
    Body::Named(Named {
        before_name: "<function=",
        after_name: ">",
        arguments: Notation::Tagged(tags),
        end: "</function>",
        ..NAME_THEN_JSON
    })
}

/// `<tool_call><function=f><parameter=a>1</parameter></function></tool_call>`
static QWEN_XML: CallForm = CallForm {
    name: "Qwen's XML",
    signs: &["<tool_call>", "<function=", "<parameter="],
    open: "<tool_call>",
    close: "</tool_call>",
    gap: "\n",
    body: function_and_parameters(true),
    ..JSON
};

static SEED: CallForm = CallForm {
    name: "Seed",
    signs: &["<seed:tool_call>", "<function=", "<parameter="],
    open: "<seed:tool_call>",
    close: "</seed:tool_call>",
    gap: "\n",
    body: function_and_parameters(false),
    ..JSON
};

/// `<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>`
static GLM: CallForm = CallForm {
    name: "GLM",
    signs: &["<tool_call>", "<arg_key>", "<arg_value>"],
    open: "<tool_call>",
    close: "</tool_call>",
    body: Body::Named(Named {
        arguments: Notation::Tagged(Tags {
            key_open: "<arg_key>",
            key_close: "</arg_key>",
            value_open: "<arg_value>",
            value_close: "</arg_value>",
            padded: false,
        }),
        ..NAME_THEN_JSON
    }),
    ..JSON
};

/// `<minimax:tool_call><invoke name="f"><parameter name="a">1</parameter></invoke></minimax:tool_call>`
static MINIMAX_XML: CallForm = CallForm {
    name: "MiniMax M2",
    signs: &["<minimax:tool_call>", "<invoke name="],
    open: "<minimax:tool_call>",
    close: "</minimax:tool_call>",
    grouping: Grouping::Joined(""),
    gap: "\n",
    body: Body::Named(Named {
        before_name: "<invoke name=\"",
        after_name: "\">",
        arguments: Notation::Tagged(Tags {
            key_open: "<parameter name=\"",
            key_close: "\">",
            value_open: "",
            value_close: "</parameter>",
            padded: false,
        }),
        end: "</invoke>",
        ..NAME_THEN_JSON
    }),
    ..JSON
};

/// `<|tool_call>call:f{a:1}<tool_call|>`
static GEMMA: CallForm = CallForm {
    name: "Gemma 4",
    signs: &["<|tool_call>"],
    open: "<|tool_call>",
    close: "<tool_call|>",
    body: Body::Named(Named { before_name: "call:", arguments: Notation::Gemma, ..NAME_THEN_JSON }),
    ..JSON
};

const fn mistral_body(id: Id) -> Body {
    Body::Named(Named { before_id: "[CALL_ID]", id, after_name: "[ARGS]", ..NAME_THEN_JSON })
}

/// `[TOOL_CALLS]f[ARGS]{"a": 1}`
static MISTRAL: CallForm = CallForm {
    name: "Mistral",
    signs: &["[TOOL_CALLS]"],
    open: "[TOOL_CALLS]",
    body: mistral_body(Id::Absent),
    ..JSON
};

/// `[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"a": 1}`
static MISTRAL_WITH_ID: CallForm = CallForm {
    name: "Mistral with ids",
    signs: &["[TOOL_CALLS]", "[CALL_ID]"],
    open: "[TOOL_CALLS]",
    body: mistral_body(Id::Given),
    ..JSON
};

/// `[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}, "id": "a1b2c3d4e"}]`
static MISTRAL_LIST: CallForm = CallForm {
    name: "Mistral's list",
    open: "[TOOL_CALLS]",
    grouping: Grouping::List,
    body: Body::Object { arguments: "arguments", with_id: true },
    ..JSON
};

/// `{"name": "f", "parameters": {"a": 1}}`, perhaps after `<|python_tag|>`.
static LLAMA: CallForm = CallForm {
    name: "Llama 3",
    signs: &["<|start_header_id|>ipython"],
    open: "<|python_tag|>",
    bare: true,
    grouping: Grouping::Joined(";"),
    body: Body::Object { arguments: "parameters", with_id: false },
    ..JSON
};

/// `<|tool_call|>[{"name": "f", "arguments": {"a": 1}}]`
static GRANITE: CallForm = CallForm {
    name: "Granite 3",
    signs: &["<|tool_call|>"],
    open: "<|tool_call|>",
    other_open: "<tool_call>",
    grouping: Grouping::List,
    ..JSON
};

/// `<function=f>{"a": 1}</function>`
static FUNCTIONARY: CallForm = CallForm {
    name: "Functionary 3.1",
    signs: &["<function=", "</function>"],
    open: "<function=",
    close: "</function>",
    body: Body::Named(Named { after_name: ">", ..NAME_THEN_JSON }),
    ..JSON
};

static NEMOTRON: CallForm = CallForm {
    name: "Nemotron Nano 2",
    signs: &["<TOOLCALL>"],
    open: "<TOOLCALL>",
    close: "</TOOLCALL>",
    grouping: Grouping::List,
    ..JSON
};

static APRIEL: CallForm =
    CallForm { name: "Apriel", open: "<tool_calls>", close: "</tool_calls>", grouping: Grouping::List, ..JSON };

static MINIMAX_JSON: CallForm = CallForm {
    name: "MiniMax M1",
    open: "<tool_calls>",
    close: "</tool_calls>",
    grouping: Grouping::Joined(""),
    gap: "\n",
    ..JSON
};

static KIMI: CallForm = CallForm {
    name: "Kimi K2",
    signs: &["<|tool_calls_section_begin|>"],
    open: "<|tool_calls_section_begin|>",
    close: "<|tool_calls_section_end|>",
    grouping: Grouping::Joined(""),
    body: Body::Named(Named {
        before_name: "<|tool_call_begin|>functions.",
        before_id: ":",
        id: Id::Index,
        after_name: "<|tool_call_argument_begin|>",
        arguments: Notation::Json,
        end: "<|tool_call_end|>",
    }),
    ..JSON
};

static DEEPSEEK: CallForm = CallForm {
    name: "DeepSeek V3.1",
    open: "<｜tool▁calls▁begin｜>",
    close: "<｜tool▁calls▁end｜>",
    grouping: Grouping::Joined(""),
    body: Body::Named(Named {
        before_name: "<｜tool▁call▁begin｜>",
        after_name: "<｜tool▁sep｜>",
        end: "<｜tool▁call▁end｜>",
        ..NAME_THEN_JSON
    }),
    ..JSON
};

static GIGACHAT: CallForm = CallForm { name: "GigaChat 3.1", open: "<|function_call|>", ..JSON };

/// `<|tool_call_start|>[f(a=1)]<|tool_call_end|>`
static LFM2: CallForm = CallForm {
    name: "LFM2",
    signs: &["List of tools: "],
    open: "<|tool_call_start|>",
    close: "<|tool_call_end|>",
    grouping: Grouping::List,
    body: Body::Named(Named { arguments: Notation::Python, ..NAME_THEN_JSON }),
    ..JSON
};

/// `<|channel|>commentary to=functions.f<|message|>{"a": 1}`. The parser is shown every call in this one way, which is
/// not how the template writes it, so the form is known by its signs alone and is not among [`FORMS`].
pub(crate) static HARMONY: CallForm = CallForm {
    name: "Harmony",
    signs: &["<|start|>assistant", "<|channel|>", "<|message|>"],
    open: "<|channel|>commentary to=functions.",
    body: Body::Named(Named { after_name: "<|message|>", ..NAME_THEN_JSON }),
    ..JSON
};
