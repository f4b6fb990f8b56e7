use kvlodge_api::responses::{self, Identity};
use kvlodge_api::{Dialect, openai};
use kvlodge_engine::Sampling;
use kvlodge_text::{Conversation, ToolChoice};
use serde_json::{Value, json};

use crate::{answers, read, tools, with_fields};

fn conversation(body: Value) -> Conversation {
    with_fields(&body, read).unwrap().conversation
}

#[test]
fn a_request_reads_as_the_same_chat_request_does() {
    let schema = json!({"type": "object", "properties": {"b": {}, "a": {}}});
    let request = json!({
        "instructions": "Be brief.",
        "input": [
            {"role": "developer", "content": "Really."},
            {"type": "message", "id": "msg_1", "role": "user", "content": [
                {"type": "input_text", "text": "What is it?"},
                {"type": "input_image", "image_url": "data:image/png;base64,AA==", "detail": "low"},
            ]},
            {"type": "reasoning", "summary": [{"text": "No."}], "content": [{"text": "Hm."}], "encrypted_content": null},
            {"role": "assistant", "content": [{"type": "output_text", "text": "One ", "annotations": []}]},
            {"type": "function_call", "call_id": "c1", "name": "look", "arguments": "{}"},
            {"role": "assistant", "content": "moment."},
            {"type": "function_call", "call_id": "c2", "name": "look", "arguments": "{\"a\": 1}"},
            {"type": "function_call_output", "call_id": "c1", "output": "A cat."},
            {"type": "function_call_output", "call_id": "c2", "output": [{"type": "input_text", "text": "Grey."}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Easy."}]},
            {"role": "assistant", "content": "A grey cat."},
            {"role": "assistant", "content": [{"type": "refusal", "refusal": "No more."}]},
            {"role": "user", "content": "Sure?"},
            {"type": "reasoning", "summary": [], "encrypted_content": "gAAAA"},
        ],
        "tools": [{"type": "function", "name": "look", "description": "Looks.", "parameters": schema, "strict": true}],
        "tool_choice": {"type": "function", "name": "look"},
        "parallel_tool_calls": false,
        "reasoning": {"effort": "low", "summary": "auto"},
        "text": {"format": {"type": "json_schema", "name": "it", "schema": schema}, "verbosity": "low"},
    });
    let chat = json!({
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "developer", "content": "Really."},
            {"role": "user", "content": [
                {"type": "text", "text": "What is it?"},
                {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA==", "detail": "low"}},
            ]},
            {"role": "assistant", "reasoning_content": "Hm.", "content": "One moment.", "tool_calls": [
                {"id": "c1", "function": {"name": "look", "arguments": "{}"}},
                {"id": "c2", "function": {"name": "look", "arguments": "{\"a\": 1}"}},
            ]},
            {"role": "tool", "tool_call_id": "c1", "content": "A cat."},
            {"role": "tool", "tool_call_id": "c2", "content": "Grey."},
            {"role": "assistant", "reasoning_content": "Easy.", "content": "A grey cat."},
            {"role": "assistant", "content": "No more."},
            {"role": "user", "content": "Sure?"},
        ],
        "tools": [{"function": {"name": "look", "description": "Looks.", "parameters": schema, "strict": true}}],
        "tool_choice": {"function": {"name": "look"}},
        "parallel_tool_calls": false,
        "reasoning_effort": "low",
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
    });
    let chat = with_fields(&chat, openai::conversation).unwrap();
    // Each API has its own names for the parts.
    let own = Conversation { sections: chat.sections.clone(), ..conversation(request) };
    assert_eq!(format!("{own:#?}"), format!("{chat:#?}"));
}

#[test]
fn the_model_gets_one_list_of_functions_and_no_hosted_tool() {
    let again = json!({"type": "function", "name": "look", "description": "Looks closer."});
    let more = json!({"type": "additional_tools", "role": "developer", "tools": [again]});
    let tools = conversation(json!({"input": [more, {"role": "user", "content": "Go"}], "tools": tools()})).tools;
    let described = tools.iter().map(|tool| (tool.name.as_str(), tool.description.as_deref()));
    let expected = [
        ("agents__spawn", Some("Helpers.\n\nStarts one.")),
        ("agents__look", Some("Reads one.")),
        ("patch", None),
        ("look", Some("Looks closer.")),
    ];
    assert_eq!(Vec::from_iter(described), expected);
    let input = &tools[2].parameters.as_ref().unwrap()["properties"]["input"];
    assert_eq!(*input, json!({"type": "string", "description": "Must match this regex grammar:\n[+-].*"}));
}

#[test]
fn a_choice_finds_its_tools() {
    let choose = |choice| conversation(json!({"input": "Go", "tools": tools(), "tool_choice": choice}));
    for (choice, name) in [
        (json!({"type": "function", "name": "look"}), "look"),
        (json!({"type": "function", "name": "look", "namespace": "agents"}), "agents__look"),
        (json!({"type": "function", "name": "spawn"}), "agents__spawn"),
        (json!({"type": "custom", "name": "patch"}), "patch"),
    ] {
        assert_eq!(choose(choice).tool_choice, ToolChoice::Named(name.into()));
    }
    let allowed = json!([{"type": "namespace", "name": "agents"}, {"type": "custom", "name": "patch"}]);
    let chosen = choose(json!({"type": "allowed_tools", "mode": "required", "tools": allowed}));
    assert_eq!(chosen.tool_choice, ToolChoice::Required);
    assert_eq!(Vec::from_iter(chosen.tools.iter().map(|tool| &tool.name)), ["agents__spawn", "agents__look", "patch"]);
}

#[test]
fn a_refusal_names_its_field() {
    let item = |item| json!({"input": [{"role": "user", "content": "Go"}, item]});
    let part = |part| item(json!({"role": "user", "content": [part]}));
    let with = |name: &str, value| json!({"input": "Go", name: value});
    let twins = json!([
        {"type": "function", "name": "a__b"},
        {"type": "namespace", "name": "a", "tools": [{"type": "function", "name": "b"}]},
    ]);
    for (body, field) in [
        (json!({"input": []}), "input"),
        (item(json!("Go")), "input[1]"),
        (item(json!({"role": "tool", "content": "Go"})), "input[1].role"),
        (item(json!({"type": "compaction", "encrypted_content": "gAAAA"})), "input[1]"),
        (item(json!({"type": "function_call", "call_id": "c1", "name": "look"})), "input[1]"),
        (item(json!({"type": "function_call_output", "output": [{"type": "input_file"}]})), "input[1].output[0]"),
        (part(json!({"type": "input_image", "file_id": "file_1"})), "input[1].content[0]"),
        (part(json!({"type": "input_text", "text": 1})), "input[1].content[0].text"),
        (with("tools", json!([{"type": "function", "function": {"name": "look"}}])), "tools[0].name"),
        (with("tools", json!([{"type": "funktion", "name": "look"}])), "tools[0].type"),
        (with("tools", json!([{"type": "namespace", "name": "n".repeat(129), "tools": []}])), "tools[0].name"),
        (with("tools", twins), "tools[1].tools[0]"),
        (json!({"input": "Go", "tools": tools(), "tool_choice": {"type": "web_search"}}), "tool_choice"),
        (json!({"input": "Go", "tools": [{"type": "web_search"}], "tool_choice": "required"}), "tool_choice"),
        (with("text", json!({"format": {"type": "json_schema", "name": "it"}})), "text.format.schema"),
        (with("text", json!({"format": "json"})), "text.format.type"),
        (with("metadata", json!({"note": "n".repeat(513)})), "metadata"),
        (with("background", json!(true)), "background"),
        (with("conversation", json!("conv_1")), "conversation"),
    ] {
        let error = with_fields(&body, |fields| {
            let options = responses::options(fields, &Sampling::default())?;
            let identity = Identity { id: "resp_1".into(), model: "smol".into(), keep: None };
            responses::format(fields, &read(fields)?, &options, identity, answers::spelling())
        });
        let error = error.err().unwrap_or_else(|| panic!("{body} was taken"));
        assert_eq!(error.status, 400);
        assert_eq!(error.body(Dialect::Responses)["error"]["param"], field, "{body}");
    }
}
