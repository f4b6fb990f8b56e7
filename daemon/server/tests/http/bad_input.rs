use kvlodge_tests::{merged, prompt};
use serde_json::json;

use crate::shared::guest;
use crate::{CHAT, COMPLETIONS, MESSAGES, RESPONSES, chat};

#[test]
fn a_bad_completion_is_refused_by_name() {
    let client = guest("careless");
    for (fields, words) in [
        (json!({"prompt": null}), "`prompt`: this field is required"),
        (json!({"prompt": ""}), "the prompt is empty"),
        (json!({"prompt": []}), "the prompt is empty"),
        (json!({"prompt": [1, -2]}), "`prompt[1]`"),
        (json!({"prompt": ["a", 5]}), "`prompt[1]`"),
        (json!({"prompt": [49_152]}), "49152 is outside the vocabulary"),
        (json!({"n": 0}), "`n`"),
        (json!({"max_tokens": -1}), "`max_tokens`"),
        (json!({"max_tokens": 1.5}), "not a whole number"),
        (json!({"temperature": "hot"}), "`temperature`"),
        (json!({"top_p": 1.5}), "`top_p`"),
        (json!({"seed": 0.5}), "`seed`"),
        (json!({"logit_bias": {"a": 1}}), "not a token id"),
        (json!({"logit_bias": {"49152": 1}}), "outside the vocabulary"),
        (json!({"cache_salt": ""}), "`cache_salt`"),
        (json!({"suffix": "b"}), "`suffix`"),
        (json!({"best_of": 2}), "`best_of`"),
        (json!({"min_tokens": -1}), "`min_tokens`"),
        (json!({"guided_regex": "a+"}), "`guided_regex`"),
    ] {
        let error =
            client.post(COMPLETIONS, merged(json!({"prompt": "a", "max_tokens": 1}), fields)).refused(400, words);
        assert_eq!(error["error"]["type"], "invalid_request_error");
    }
    for body in ["", "[]", r#"{"prompt": "a""#] {
        client.post(COMPLETIONS, body).refused(400, "not a JSON object");
    }
    client.post("/v1/embeddings", "{}").refused(404, "no route");
    client.get(COMPLETIONS).refused(405, "no route");
    client.get("/v1/models/%ff").refused(404, "does not exist");

    let harmless =
        json!({"suffix": "", "best_of": 1, "top_k": -1, "max_tokens": 1.0, "seed": -5, "user": "u", "n": null});
    client.complete(&prompt(1, 2), harmless);
    client.complete(&prompt(1, 2), json!({"top_k": -1.0, "seed": 7.0}));
}

#[test]
fn a_bad_conversation_is_refused_by_name() {
    let client = guest("rambling");
    let said = |content| json!({"messages": [{"role": "user", "content": content}]});
    let schema =
        |schema| json!({"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}});
    let image = json!({"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}});
    for (fields, words) in [
        (json!({"messages": []}), "`messages` is empty"),
        (json!({"messages": [{"role": "robot", "content": "a"}]}), "`messages[0].role`"),
        (said(json!(null)), "`messages[0].content`"),
        (said(json!([{"type": "text", "text": 5}])), "`messages[0].content[0].text`"),
        (said(json!([{"type": "input_audio"}])), "`input_audio` is not supported"),
        (said(json!([{"type": "image_url", "image_url": 5}])), "image_url.url"),
        (said(json!([image])), "does not take images"),
        (schema(json!({"type": "colour"})), "invalid JSON schema"),
        (schema(json!({"$ref": "#/nowhere"})), "invalid JSON schema"),
        (json!({"response_format": {"type": "yaml"}}), "`yaml` is not supported"),
        (json!({"chat_template_kwargs": {"refuse": true}}), "roles must alternate"),
        (json!({"tool_choice": "required"}), "needs `tools`"),
        (json!({"tools": [{"type": "custom"}]}), "`tools[0].type`"),
        (json!({"functions": [{"name": "f"}]}), "`functions`"),
        (json!({"top_logprobs": 2}), "needs `logprobs: true`"),
        (json!({"modalities": ["text", "audio"]}), "`modalities`"),
    ] {
        client.post(CHAT, merged(chat("A", "B"), fields)).refused(400, words);
    }
    for (fields, words) in [
        (json!({"max_tokens": null}), "`max_tokens`: this field is required"),
        (json!({"messages": [], "system": "A"}), "`messages`"),
        (said(json!([{"type": "tool_use"}])), "`messages[0].content[0]`"),
        (said(json!([{"type": "tool_result"}])), "needs `tool_use_id`"),
        (said(json!([{"type": "tool_reference"}])), "needs `tool_name`"),
        (said(json!([{"type": "mid_conv_system"}])), "needs `content`"),
        (said(json!([{"type": "document", "source": {"type": "base64", "data": "AAAA"}}])), "not plain text"),
        (json!({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}), "`tools[0].type`"),
        (json!({"output_config": {"format": {"type": "json_schema", "schema": {"type": 5}}}}), "invalid JSON schema"),
    ] {
        let error = client.post(MESSAGES, merged(chat("A", "B"), fields)).refused(400, words);
        assert_eq!((&error["type"], &error["error"]["type"]), (&json!("error"), &json!("invalid_request_error")));
    }
}

#[test]
fn json_cannot_hide_from_the_limits_in_a_string() {
    const KEY: &str = "$serde_json::private::RawValue";
    let client = guest("smuggling");
    let hiding = json!({KEY: "[[1]]"}).to_string();
    for object in [hiding.clone(), hiding.replace('$', r"\u0024").replace("\":", "\" \n:")] {
        let tool = format!(r#"{{"type": "function", "name": "f", "parameters": {{"default": {object}}}}}"#);
        let body = format!(r#"{{"input": "\"\\", "max_output_tokens": 1, "tools": [{tool}]}}"#);
        client.post(RESPONSES, body).refused(400, "is reserved");
        let schema = json!({"structured_outputs": {"json": object}});
        client.post(CHAT, merged(chat("A", "B"), schema)).refused(400, "is reserved");
    }
    client.post(CHAT, chat(KEY, &hiding)).ok();

    // A call's arguments stay the text that they are.
    let prompt_tokens = |arguments: &str| {
        let call = json!({"id": "a", "type": "function", "function": {"name": "f", "arguments": arguments}});
        let messages = json!([
            {"role": "user", "content": "A"},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "a", "content": "B"},
        ]);
        client.post(CHAT, json!({"messages": messages, "max_tokens": 1})).ok()["usage"]["prompt_tokens"].take()
    };
    assert_eq!(prompt_tokens(&hiding), prompt_tokens(&json!(hiding).to_string()));
}

#[test]
fn fields_that_the_first_release_ignored_are_not_refused() {
    let client = guest("loyal");
    let block = json!([{"type": "text", "text": "A", "cache_control": {"ttl": 5}, "prompt_cache_breakpoint": true}]);
    for fields in [
        json!({"ignore_eos": true, "min_tokens": 100}),
        json!({"ignore_eos": true, "min_tokens": -1}),
        json!({"min_tokens": ""}),
        json!({"structured_outputs": ""}),
        json!({"structured_outputs": []}),
        json!({"prompt_cache_key": 7}),
        json!({"prompt_cache_key": "€".repeat(2000)}),
        json!({"prompt_cache_retention": "forever"}),
        json!({"prompt_cache_options": {"ttl": 300, "mode": "auto", "prewarm": "yes"}}),
        json!({"prompt_cache_options": true}),
        json!({"cache_control": "ephemeral"}),
        json!({"messages": [{"role": "user", "content": block}]}),
    ] {
        for route in [CHAT, MESSAGES] {
            let usage = client.post(route, merged(chat("A", "B"), fields.clone())).ok()["usage"].take();
            assert_eq!(usage.get("completion_tokens").unwrap_or(&usage["output_tokens"]), 1, "{fields}");
        }
    }
}
