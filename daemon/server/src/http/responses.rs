//! OpenAI's `/v1/responses`. A route with an id in its path gets that, and its query's parameters, as fields.

use kvlodge_api::responses::stored::{input_page, not_found, previous_not_found, recall};
use kvlodge_api::responses::{self, Identity};
use serde_json::{Value, json};

use super::stored::Stored;
use super::{ApiError, Call, Fields, Reply, Result};

/// A request's items, with the stored ones filled in.
struct Items {
    /// The conversation that it continues.
    earlier: Vec<Value>,
    input: Vec<Value>,
    recalled_bytes: usize,
}

pub fn create(call: &Call, fields: &Fields) -> Result<Reply> {
    let options = responses::options(fields, call.default_sampling())?;
    let mut stored = Stored::of(call);
    let Items { earlier, input, recalled_bytes } = items(&mut stored, fields)?;
    let request = responses::read(fields, &earlier, &input)?;
    let id = stored.new_id();
    let is_stored = fields.get("store")?.unwrap_or(true);
    let keep = is_stored.then(|| stored.keeper(&id, earlier.iter().chain(&input)));
    let identity = Identity { id, model: call.name.clone(), keep };
    let format = responses::format(fields, &request, &options, identity, call.spelling())?;
    let mut run = call.submit(vec![call.render(&request.conversation)?], &options)?;
    run.held_bytes += recalled_bytes;
    Ok(Reply::Generated { run, format, stream: options.stream })
}

/// A reference to an item that is lost stays, and the reader refuses it.
fn items(stored: &mut Stored, fields: &Fields) -> Result<Items> {
    let mut input = responses::input(fields)?;
    let conversation = match fields.get::<String>("previous_response_id")? {
        Some(id) => stored.conversation(&id)?.ok_or_else(|| previous_not_found(&id))?,
        None => Vec::new(),
    };
    let origin = |item: &Value| responses::origin_of_item(responses::reference(item)?);
    let outputs = stored.outputs(input.iter().filter_map(origin).map(|(id, _)| id).collect())?;
    let mut references = Vec::new();
    let mut referred = Vec::new();
    for item in &mut input {
        if let Some(found) = origin(item).and_then(|(id, index)| outputs.get(&id)?.items.get(index)) {
            references.push(item);
            referred.push(found);
        }
    }
    let (mut earlier, recalled_bytes) = recall(conversation.iter().chain(referred))?;
    let referred = earlier.split_off(conversation.len());
    for (reference, item) in references.into_iter().zip(referred) {
        *reference = item;
    }
    Ok(Items { earlier, input, recalled_bytes })
}

pub fn get(call: &Call, fields: &Fields) -> Result<Reply> {
    fields.refuse(&[("stream", "false".into())])?;
    let id: String = fields.require("id")?;
    let object = Stored::of(call).object(&id)?.ok_or_else(|| not_found(&id))?;
    serde_json::from_str(object.get()).map(Reply::Json).map_err(ApiError::internal)
}

pub fn delete(call: &Call, fields: &Fields) -> Result<Reply> {
    let id: String = fields.require("id")?;
    if !Stored::of(call).delete(&id)? {
        return Err(not_found(&id));
    }
    Ok(Reply::Json(json!({"id": id, "object": "response", "deleted": true})))
}

pub fn input_items(call: &Call, fields: &Fields) -> Result<Reply> {
    let id: String = fields.require("id")?;
    let input = Stored::of(call).input(&id)?.ok_or_else(|| not_found(&id))?;
    input_page(fields, &id, &input).map(Reply::Json)
}
