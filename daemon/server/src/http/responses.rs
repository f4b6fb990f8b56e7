//! OpenAI's `/v1/responses`.

use axum::http::StatusCode;
use kvlodge_api::random_id;
use kvlodge_api::responses::{self, Identity};

use super::{ApiError, Call, Fields, Reply, Result};

pub fn create(call: &Call, fields: &Fields) -> Result<Reply> {
    if let Some(id) = fields.get::<String>("previous_response_id")? {
        let message = format!("Previous response with id '{id:.200}' not found.");
        return Err(ApiError::new(StatusCode::BAD_REQUEST, "previous_response_not_found", message));
    }
    let options = responses::options(fields, call.default_sampling())?;
    let request = responses::read(fields, &[], &responses::input(fields)?)?;
    let identity = Identity { id: random_id("resp_"), model: call.name.clone(), keep: None };
    let format = responses::format(fields, &request, &options, identity, call.spelling())?;
    let run = call.submit(vec![call.render(&request.conversation)?], &options)?;
    Ok(Reply::Generated { run, format, stream: options.stream })
}
