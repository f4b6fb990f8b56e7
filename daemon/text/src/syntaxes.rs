//! The call syntaxes that kvlodge knows.

use crate::notation::{BRACES, Frame, JSON, Notation, PYTHON, Quote};
use crate::syntax::{Call, CallSyntax, Layout, Pairs};

/// Of those that differ only in how they write values, the commonest is first.
pub static SYNTAXES: [CallSyntax; 17] = [
    TAGGED,
    MISTRAL_LIST,
    mistral_named(false),
    mistral_named(true),
    LLAMA,
    HARMONY,
    function_tags(PYTHON.words, JSON),
    function_tags(JSON.words, JSON),
    function_tags(PYTHON.words, PYTHON),
    glm(GLM_LINES),
    glm(Frame { open: "", after_key: "</arg_key><arg_value>", after_value: "</arg_value>", ..GLM_LINES }),
    gemma("null"),
    gemma("None"),
    python_calls(Quote::Single, JSON),
    python_calls(Quote::Raw("'"), PYTHON),
    python_calls(Quote::Raw("\""), PYTHON),
    GRANITE_3,
];

/// Qwen2.5, Qwen3 and Granite 4: `<tool_call>{"name": "f", "arguments": {}}</tool_call>`
pub const TAGGED: CallSyntax = CallSyntax {
    opener: "<tool_call>",
    other_opener: None,
    closer: "</tool_call>",
    padding: "\n",
    separator: "\n",
    layout: Layout::Each,
    call: Call::Object { arguments_key: "arguments" },
    end_token: None,
    needs_short_ids: false,
    is_written_by_template: true,
};

const PLAIN: CallSyntax = CallSyntax { closer: "", padding: "", separator: "", ..TAGGED };
const LIST: CallSyntax = CallSyntax { separator: ", ", layout: Layout::List, ..PLAIN };

/// `{"name": "f", "parameters": {}}`
const LLAMA: CallSyntax = CallSyntax {
    opener: "<|python_tag|>",
    separator: "; ",
    layout: Layout::Alone,
    call: Call::Object { arguments_key: "parameters" },
    ..PLAIN
};

/// Mistral 7B and Nemo: `[TOOL_CALLS][{"name": "f", "arguments": {}}]`
const MISTRAL_LIST: CallSyntax = CallSyntax { opener: "[TOOL_CALLS]", needs_short_ids: true, ..LIST };

/// `<|tool_call|>[{"name": "f", "arguments": {}}]`
const GRANITE_3: CallSyntax =
    CallSyntax { opener: "<|tool_call|>", other_opener: Some(TAGGED.opener), is_written_by_template: false, ..LIST };

/// gpt-oss: ` to=functions.f<|channel|>commentary json<|message|>{}`
const HARMONY: CallSyntax = CallSyntax {
    opener: " to=functions.",
    layout: Layout::Message,
    call: Call::Named { has_id: false, before_arguments: "<|channel|>commentary json<|message|>" },
    end_token: Some("<|call|>"),
    ..PLAIN
};

/// Later Mistral models: `[TOOL_CALLS]f[ARGS]{}`
const fn mistral_named(has_id: bool) -> CallSyntax {
    let call = Call::Named { has_id, before_arguments: "[ARGS]" };
    CallSyntax { opener: "[TOOL_CALLS]", call, needs_short_ids: true, ..PLAIN }
}

/// Qwen3-Coder, Qwen3.5 and later, and Nemotron 3: `<tool_call><function=f><parameter=x>1</parameter></function>…`
const fn function_tags(words: [&'static str; 3], nested: Notation) -> CallSyntax {
    let object = Frame {
        open: ">\n",
        before_key: "<parameter=",
        after_key: ">\n",
        after_value: "\n</parameter>\n",
        separator: "",
        close: "</function>",
    };
    let arguments = Notation { quote: Quote::Bare, words, object, quotes_keys: false, sorts_keys: false };
    let pairs = Pairs { before_name: "<function=", may_lack_opener: true, arguments, lists: nested, objects: nested };
    CallSyntax { call: Call::Pairs(pairs), ..TAGGED }
}

const GLM_LINES: Frame = Frame {
    open: "\n",
    before_key: "<arg_key>",
    after_key: "</arg_key>\n<arg_value>",
    after_value: "</arg_value>\n",
    separator: "",
    close: "</tool_call>",
};

/// `<tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>`, with line ends until GLM-4.6
const fn glm(object: Frame) -> CallSyntax {
    let arguments = Notation { quote: Quote::Bare, object, quotes_keys: false, ..JSON };
    let pairs = Pairs { before_name: "", may_lack_opener: false, arguments, lists: JSON, objects: JSON };
    CallSyntax { separator: object.open, call: Call::Pairs(pairs), end_token: Some("<|observation|>"), ..PLAIN }
}

/// Gemma 4: `<|tool_call>call:f{x:<|"|>text<|"|>}<tool_call|>`
const fn gemma(null: &'static str) -> CallSyntax {
    let own = Notation {
        quote: Quote::Raw("<|\"|>"),
        words: ["true", "false", null],
        object: Frame { after_key: ":", separator: ",", ..BRACES },
        quotes_keys: false,
        sorts_keys: true,
    };
    let call =
        Call::Pairs(Pairs { before_name: "call:", may_lack_opener: false, arguments: own, lists: own, objects: own });
    CallSyntax { opener: "<|tool_call>", closer: "<tool_call|>", call, end_token: Some("<|tool_response>"), ..PLAIN }
}

/// LFM2.5: `<|tool_call_start|>[f(x='text')]<|tool_call_end|>`
const fn python_calls(quote: Quote, lists: Notation) -> CallSyntax {
    let object = Frame { open: "(", after_key: "=", close: ")", ..BRACES };
    let arguments = Notation { quote, object, quotes_keys: false, ..PYTHON };
    let call = Call::Pairs(Pairs { before_name: "", may_lack_opener: false, arguments, lists, objects: JSON });
    CallSyntax { opener: "<|tool_call_start|>", closer: "<|tool_call_end|>", call, ..LIST }
}
