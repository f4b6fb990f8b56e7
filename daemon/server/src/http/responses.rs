//! OpenAI's `/v1/responses`. A route with an id in its path gets that, and its query's parameters, as fields.

use std::collections::BTreeSet;

use futures::FutureExt;
use kvlodge_api::responses::stored::{Page, not_found, previous_not_found, recall};
use kvlodge_api::responses::{self, Identity};
use kvlodge_store::Json;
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
    let Items { earlier, input, recalled_bytes } = items(call, &mut stored, fields)?;
    let request = responses::read(fields, &earlier, &input)?;
    let id = stored.new_id();
    let is_stored = fields.get("store")?.unwrap_or(true);
    let keep = is_stored.then(|| stored.keeper(&id, earlier.iter().chain(&input)));
    let identity = Identity { id, model: call.name.clone(), keep };
    let format = responses::format(fields, &request, &options, identity, call.spelling())?;
    let mut run = call.submit_since(stored.time_of_blocks(), vec![call.render(&request.conversation)?], &options)?;
    run.held_bytes += recalled_bytes;
    Ok(Reply::Generated { run, format, stream: options.stream })
}

/// A reference to an item that is lost stays, and the reader refuses it.
fn items(call: &Call, stored: &mut Stored, fields: &Fields) -> Result<Items> {
    let conversation = match fields.get::<String>("previous_response_id")? {
        Some(id) => call.turn().wait_for(stored.conversation(&id))?.ok_or_else(|| previous_not_found(&id))?,
        None => Vec::new(),
    };
    let origin = |item: &Value| responses::origin_of_item(responses::reference(item)?);
    // The parsed input is many times the body's size, so it is not kept while the turn is given up.
    let ids: BTreeSet<_> = responses::input(fields)?.iter().filter_map(origin).map(|(id, _)| id).collect();
    let outputs = call.turn().wait_for(stored.outputs(ids))?;
    let mut input = responses::input(fields)?;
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
        // The id of a listed input item also names a response and a position, but not in its output.
        if reference["id"] == item["id"] {
            *reference = item;
        }
    }
    Ok(Items { earlier, input, recalled_bytes })
}

pub fn get(call: &Call, fields: &Fields) -> Result<Reply> {
    fields.refuse(&[("stream", "false".into())])?;
    let id: String = fields.require("id")?;
    let mut stored = Stored::of(call);
    let lookup = async move { stored.object(&id).await?.ok_or_else(|| not_found(&id)) };
    let read = |object: Json| serde_json::from_str(object.get()).map_err(ApiError::internal);
    Ok(Reply::Awaited(call.new_pass().look_up(lookup, read).boxed()))
}

pub fn delete(call: &Call, fields: &Fields) -> Result<Reply> {
    let id: String = fields.require("id")?;
    let stored = Stored::of(call);
    let deletion = async move {
        if !stored.delete(&id).await? {
            return Err(not_found(&id));
        }
        Ok(json!({"id": id, "object": "response", "deleted": true}))
    };
    Ok(Reply::Awaited(call.new_pass().look_up(deletion, Ok).boxed()))
}

pub fn input_items(call: &Call, fields: &Fields) -> Result<Reply> {
    let id: String = fields.require("id")?;
    let page = Page::read(fields, &id)?;
    let mut stored = Stored::of(call);
    let lookup = async move { stored.input(&id).await?.ok_or_else(|| not_found(&id)) };
    Ok(Reply::Awaited(call.new_pass().look_up(lookup, move |input| page.of(&input)).boxed()))
}
